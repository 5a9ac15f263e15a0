// @ts-check
// One event: its fields, its spectrogram with the event's box, and playback.

import { brief, fillRows, INK, say, tintOf } from "../ink.js";
import { COLOURS } from "../raster.js";
import { fetchJson, sendRequest } from "./api.js";
import { getElement, getTypedElement } from "./dom.js";
import { formatFields, formatFrequency, formatTime, getLabel } from "./format.js";

/**
 * @import {StoredEvent} from "./api.js"
 * @typedef {{duration_s: number, top_hz: number, shape: number[], codes: string, speed: number,
 *   sources: string[]}} Spectrogram
 */

const SPEEDS = Array.from({ length: 13 }, (_, index) => 2 ** (index - 6));
const TICK_FRACTIONS = [0, 0.25, 0.5, 0.75, 1];

const panel = getElement("#detail");
const plot = getElement(".plot", panel);
const audio = getTypedElement("audio", HTMLAudioElement);
const sourceSelect = getTypedElement("#source", HTMLSelectElement);
const speedSelect = getTypedElement("#speed", HTMLSelectElement);

/** @type {{url: string, event: StoredEvent} | null} */
let shown = null;
let clipDurationS = 0;
let abortController = new AbortController();
let shouldAutoplay = false; // from pressing play until pressing pause, across events

/** Shows `event`, or hides the panel. @param {string} storeUrl @param {StoredEvent | null} event */
export function showDetail(storeUrl, event) {
  const previous = shown;
  shown = event && { url: `${storeUrl}/events/${event.number}`, event };
  panel.hidden = !event;
  if (event) {
    say(getElement("h2 b", panel), getLabel(event) ?? "sound");
    say(getElement("h2 small", panel), `${formatTime(event)} · #${event.number}`);
    panel.style.setProperty("--tint", tintOf(getLabel(event), INK.text));
    fillRows(getElement("dl", panel), "field", formatFields(event), (row, [name, value]) => {
      say(row.firstChild, name);
      say(row.lastChild, value);
    });
  }
  if (shown?.url === previous?.url && event?.clip === previous?.event.clip) return;
  sourceSelect.value = "mixture";
  loadClip(null);
}

export function togglePlayback() {
  shouldAutoplay = audio.paused;
  if (!audio.paused) audio.pause();
  else if (audio.src) startPlayback();
}

function startPlayback() {
  // It rejects if the next clip interrupts it, or if the browser first requires a tap.
  audio.play().catch(() => {});
}

/** @param {string | null} speed null for the server's choice */
async function loadClip(speed) {
  abortController.abort();
  abortController = new AbortController();
  const { signal } = abortController;
  URL.revokeObjectURL(audio.src);
  audio.removeAttribute("src");
  audio.load();
  plot.style.visibility = "hidden";
  if (!shown) return;
  const { url, event } = shown;
  showClipNotice(event.clip ? "" : "No clip is stored for this event.");
  if (!event.clip) return;
  try {
    const query = `source=${sourceSelect.value}`;
    /** @type {Spectrogram} */
    const spectrogram = await fetchJson(`${url}/spectrogram?${query}`, { signal });
    drawSpectrogram(spectrogram, event);
    sourceSelect.hidden = spectrogram.sources.length < 2;
    speedSelect.value = speed ?? String(spectrogram.speed);
    const response = await sendRequest(`${url}/audio?${query}&speed=${speedSelect.value}`, {
      signal,
    });
    // A blob is seekable in every browser, without range requests.
    audio.src = URL.createObjectURL(await response.blob());
    if (shouldAutoplay) startPlayback();
  } catch (error) {
    if (!signal.aborted && error instanceof Error) showClipNotice(error.message);
  }
}

/** Shows `text` in place of the clip, unless it is empty. @param {string} text */
function showClipNotice(text) {
  say(getElement("#clip-notice"), text);
  for (const selector of ["#clip", "#player"]) getElement(selector).hidden = Boolean(text);
}

/** @param {Spectrogram} spectrogram @param {StoredEvent} event */
function drawSpectrogram({ duration_s: durationS, top_hz: topHz, shape, codes }, event) {
  const canvas = getTypedElement("canvas", HTMLCanvasElement, plot);
  [canvas.height, canvas.width] = shape;
  const image = new ImageData(canvas.width, canvas.height);
  const pixels = Uint32Array.from(atob(codes), (code) => COLOURS[code.charCodeAt(0)]);
  image.data.set(new Uint8ClampedArray(pixels.buffer));
  canvas.getContext("2d")?.putImageData(image, 0, 0);
  const startS = event.clip_offset_s ?? 0;
  const insets = [
    1 - (event.high_hz ?? topHz) / topHz,
    1 - (startS + event.duration_s) / durationS,
    (event.low_hz ?? 0) / topHz,
    startS / durationS,
  ];
  getElement("#box").style.inset = insets.map((inset) => `${100 * Math.max(inset, 0)}%`).join(" ");
  const frequencyTicks = TICK_FRACTIONS.map((fraction) => formatFrequency(fraction * topHz));
  const timeTicks = TICK_FRACTIONS.map((fraction) => `${brief(fraction * durationS)} s`);
  fillRows(getElement("#frequency-axis"), "tick", frequencyTicks, say);
  fillRows(getElement("#time-axis"), "tick", timeTicks, say);
  clipDurationS = durationS;
  plot.style.visibility = "";
  movePlayhead();
}

function movePlayhead() {
  const fraction = (audio.currentTime * Number(speedSelect.value)) / clipDurationS;
  getElement("#playhead").style.left = `${100 * fraction}%`;
}

function animatePlayhead() {
  movePlayhead();
  if (!audio.paused) requestAnimationFrame(animatePlayhead);
}

speedSelect.append(
  ...SPEEDS.map(
    (speed) => new Option(`speed × ${speed < 1 ? `1/${1 / speed}` : speed}`, `${speed}`),
  ),
);
sourceSelect.onchange = speedSelect.onchange = () => loadClip(speedSelect.value);
audio.onseeked = movePlayhead;
audio.onplay = () => {
  shouldAutoplay = true;
  animatePlayhead();
};
audio.onpause = () => {
  if (audio.src && !audio.ended) shouldAutoplay = false;
};
plot.onclick = ({ offsetX }) => {
  if (!audio.src) return;
  audio.currentTime = ((offsetX / plot.clientWidth) * clipDurationS) / Number(speedSelect.value);
  startPlayback();
};
