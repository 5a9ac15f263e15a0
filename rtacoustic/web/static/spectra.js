// The spectrogram, and the LOFAR and DEMON waterfalls.

import { fixed, hertz, INK, isNamed, say, shorten, tintOf } from "./ink.js";
import { multiples, roundStep, Sheet } from "./sheet.js";
import { ages, MARGINS, showSpans, timeAxis } from "./timeline.js";

const RIBBON = 20;
const TRACE = 49;
const MARK_ROWS_Y = [5, 16];
const MARKS_HZ = [1e5, 5e4, 2e4, 1e4, 4000, 2000, 1000, 500, 200, 50];

export function showSpectrogram(panel, node, station) {
  const raster = node.spectra.get("spectrogram").find(({ spanS }) => spanS === station.spanS);
  const { canvas, t, lowDb, highDb } = raster.paint();
  const sheet = new Sheet(panel, { ...MARGINS, top: node.verdict ? RIBBON : 0 });
  const xOf = timeAxis(sheet, node, station.spanS);
  sheet.within(() => {
    sheet.pen.transform(0, -1, -1, 0, xOf(t), sheet.bottom); // frequency up, the past to the left
    sheet.pen.drawImage(canvas, 0, 0, sheet.height, sheet.width);
  });
  let above = -Infinity;
  for (const hz of [raster.topHz, ...MARKS_HZ.filter((mark) => mark < raster.topHz)]) {
    const y = sheet.bottom - raster.shareOf(hz) * sheet.height;
    if (y - above < 22) continue;
    above = y;
    sheet.side(hertz(hz), y);
    sheet.across(y, INK.text, 0.05);
  }
  drawRibbon(sheet, node.verdicts.since(node.t - station.spanS), xOf);
  say(panel.querySelector("small"), `Hz · ${fixed(lowDb)} to ${fixed(highDb)} dB/Hz`);
  showSpans(panel, station);
}

/** What each stretch of the sound was called. */
function drawRibbon(sheet, verdicts, xOf) {
  const runs = [];
  for (const { t, lengthS, label } of verdicts) {
    const run = runs.at(-1);
    if (run?.label === label && t - run.toT < lengthS) run.toT = t + lengthS / 4;
    else runs.push({ label, fromT: t - lengthS / 4, toT: t + lengthS / 4 });
  }
  for (const { label, fromT, toT } of runs) {
    const [from, to] = [Math.max(xOf(fromT), sheet.left), xOf(toT)];
    if (to <= from || !isNamed(label)) continue;
    const colour = tintOf(label);
    sheet.box(from, RIBBON - 6, Math.max(to - from - 1, 1), 2.5, colour);
    const words = shorten(label);
    if (to - from > 6.5 * words.length) sheet.text(words, from, 6, { colour, align: "left" });
  }
}

export function showLofar(panel, node, { spanS }) {
  const { tonals_hz: tonalsHz = [], tonals_db: tonalsDb = [] } = node.sonar ?? {};
  // Where labels would overlap, the first is drawn, so the strongest go first.
  const marks = tonalsHz.map((hz, i) => [hz, fixed(hz, 1), tonalsDb[i] ?? 0]);
  marks.sort((a, b) => b[2] - a[2]);
  drawWaterfall(panel, node.spectra.get("lofar"), spanS, marks);
  const count = `${tonalsHz.length || "no"} tonal${tonalsHz.length === 1 ? "" : "s"}`;
  say(panel.querySelector("small"), `Hz · ${count}`);
}

export function showDemon(panel, node, { spanS }) {
  const { shaft_hz: shaftHz, blades } = node.sonar ?? {};
  const marks = shaftHz ? [[shaftHz, "shaft"]] : [];
  if (shaftHz && blades) marks.push([shaftHz * blades, "blades"]);
  drawWaterfall(panel, node.spectra.get("demon"), spanS, marks);
  say(panel.querySelector("small"), shaftHz ? `Hz · shaft at ${fixed(shaftHz, 2)}` : "Hz");
}

/** As on a sonar: frequency across, the newest line on top, and its trace above that. */
function drawWaterfall(panel, rasters, spanS, marks) {
  const raster = rasters.find((each) => each.spanS === spanS);
  const { canvas, lowDb } = raster.paint();
  const sheet = new Sheet(panel, { ...MARGINS, left: 48, top: TRACE });
  const xOf = (hz) => sheet.left + raster.shareOf(hz) * sheet.width;
  sheet.within(() => sheet.pen.drawImage(canvas, sheet.left, sheet.top, sheet.width, sheet.height));
  for (const hz of multiples(0, raster.topHz, roundStep(raster.topHz, sheet.width / 60))) {
    sheet.foot(hertz(hz), xOf(hz));
  }
  for (const [s, words] of ages(spanS, sheet.height / 36)) {
    sheet.side(words, sheet.top + (s / spanS) * sheet.height);
  }
  const rangeDb = Math.max(Math.max(...raster.latest) - lowDb, 12);
  const trace = Array.from(raster.latest, (db, cell) => [
    sheet.left + ((cell + 0.5) / raster.cells) * sheet.width,
    TRACE - 3 - (Math.max(db - lowDb, 0) / rangeDb) * (TRACE - 27),
  ]);
  sheet.line(trace, INK.accent, { alpha: 0.9 });
  const rows = MARK_ROWS_Y.map((y) => ({ y, usedXs: [] }));
  for (const [hz, words] of marks) {
    const row = rows.find(({ usedXs }) => usedXs.every((x) => Math.abs(x - xOf(hz)) >= 40));
    if (hz > raster.topHz || !row) continue;
    row.usedXs.push(xOf(hz));
    sheet.text(words, Math.min(xOf(hz), sheet.right - 20), row.y, { colour: INK.warning });
  }
}
