// The nodes to choose from, the chosen one's status, and anything that is wrong.

import { brief, clock, duration, fillRows, percent, say } from "./ink.js";

export function showHeader(station) {
  const { nodes, chosen } = station;
  fillRows(document.getElementById("nodes"), "node", nodes, (button, node, index) => {
    say(button.lastChild, node.name);
    button.dataset.state = stateOf(node, station);
    button.title = node.endpoint;
    button.setAttribute("aria-pressed", node === chosen);
    button.onclick ??= () => (station.choice = index);
  });
  fillRows(
    document.getElementById("vitals"),
    "vital",
    chosen ? vitals(chosen, station) : [],
    (row, [name, value]) => {
      say(row.firstChild, name);
      say(row.lastChild, value);
    },
  );
  fillRows(document.getElementById("notices"), "notice", notices(station), (row, [tone, words]) => {
    say(row, words);
    row.dataset.tone = tone;
  });
  const title = chosen ? `${chosen.name}: ${stateOf(chosen, station)} · rtacoustic` : "rtacoustic";
  say(document.querySelector("title"), title);
}

function stateOf(node, station) {
  return station.connected && node.up ? (node.status?.state ?? "starting") : "gone";
}

function vitals(node, station) {
  const { status } = node;
  const state = ["state", stateOf(node, station)];
  if (!status?.sample_rate) return [state];
  return [
    state,
    [status.replay ? "replay" : "device", status.device],
    ["rate", `${brief(status.sample_rate / 1000)} kHz`],
    ["load", percent(status.load)],
    ["lost", duration(status.lost_s)],
    ["stored", status.store && String(status.store.total ?? status.store.events)],
    [
      status.clock_synced === false && !status.replay ? "unsynced" : "time",
      status.time && clock(new Date(status.time)),
    ],
  ].filter(([, value]) => value);
}

function notices(station) {
  if (station.connected === false) {
    return [["fault", "The web server is gone. This page picks up when it returns."]];
  }
  return station.nodes.flatMap(({ name, endpoint, up, status }) => {
    if (!status) return up ? [] : [["warning", `No daemon answers at ${endpoint}. Still trying.`]];
    if (!up)
      return [["fault", `${name} is gone. This page picks up when it returns at ${endpoint}.`]];
    const problems = [status.problem, status.store?.problem].filter(Boolean);
    return problems.map((problem) => ["warning", `${name}: ${problem}`]);
  });
}
