// Receives batches from the server, and redraws the panels that have something to show.

import { showDial } from "./dial.js";
import { showEvents } from "./events.js";
import { showHeader } from "./header.js";
import { showHistory, showRange } from "./history.js";
import { showMap } from "./map.js";
import { showClasses, showLevels, showSonar } from "./readouts.js";
import { showDemon, showLofar, showSpectrogram } from "./spectra.js";
import { Station } from "./station.js";

const RETRY_MS = 2000;
const SILENT_MS = 8000; // the server sends something each second

// Each panel's id, whether the chosen node or the station has data for it, and what draws it.
const PANELS = [
  ["spectrogram", (node) => node.spectra.has("spectrogram"), showSpectrogram],
  ["history", (node) => node.hasBearings, showHistory],
  ["lofar", (node) => node.spectra.has("lofar"), showLofar],
  ["demon", (node) => node.spectra.has("demon"), showDemon],
  ["dial", (node) => node.hasBearings, showDial],
  ["map", (node, station) => node.hasPlaces || station.hasWorld, showMap],
  ["classes", (node) => node.verdict, showClasses],
  ["range", (node) => node.range, showRange],
  ["sonar", (node) => node.sonar, showSonar],
  ["levels", (node) => node.level || node.status?.channels.length, showLevels],
  ["events", (_, station) => station.events.size, showEvents],
].map(([id, hasData, show]) => ({ panel: document.getElementById(id), hasData, show }));

const station = new Station();
let after = ""; // the server's run, and our place in its backlog
let frame = 0;

function draw() {
  frame = 0;
  showHeader(station);
  const node = station.chosen;
  document.body.classList.toggle("stale", !(station.connected && node?.isHearing));
  // First settle the layout, because each panel draws at its own size.
  for (const { panel, hasData } of PANELS) panel.hidden = !(node && hasData(node, station));
  for (const { panel, show } of PANELS) if (!panel.hidden) show(panel, node, station);
}

function redraw() {
  if (!frame) frame = requestAnimationFrame(draw);
}

function connect() {
  const source = new EventSource(`stream?after=${after}`);
  let watchdog = setTimeout(giveUp, SILENT_MS);

  function giveUp() {
    clearTimeout(watchdog);
    source.close();
    station.connected = false;
    redraw();
    setTimeout(connect, RETRY_MS);
  }

  source.onerror = giveUp;
  source.onmessage = ({ data, lastEventId }) => {
    clearTimeout(watchdog);
    watchdog = setTimeout(giveUp, SILENT_MS);
    if (lastEventId.split("-")[0] !== after.split("-")[0]) station.forget();
    after = lastEventId;
    station.take(JSON.parse(data));
    // The history page reports why a store cannot be read.
    station.events.loadStoredEvents(station.nodes).then(redraw, () => {});
    redraw();
  };
}

addEventListener("resize", redraw);
addEventListener("click", redraw);
connect();
