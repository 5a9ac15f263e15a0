// Bearings and ranges against time.

import { brief, INK, isNamed, metres, say, tintOf } from "./ink.js";
import { multiples, roundStep, Sheet } from "./sheet.js";
import { MARGINS, showSpans, timeAxis } from "./timeline.js";

const PAUSE_S = 1; // a longer one breaks a track's line

export function showHistory(panel, node, station) {
  const sheet = new Sheet(panel, MARGINS);
  const xOf = timeAxis(sheet, node, station.spanS);
  const yOf = (angle) => sheet.bottom - 4 - (angle / 360) * (sheet.height - 8);
  const placed = (series) =>
    series.since(node.t - station.spanS).filter((point) => point.azimuth_deg != null);
  const placeOf = (point) => [xOf(point.t), yOf(node.angleOf(point))];
  sheet.within(() => {
    for (const angle of multiples(45, 315, 45))
      sheet.across(yOf(angle), INK.line, angle % 90 ? 0.45 : 1);
    for (const sighting of placed(node.sightings)) {
      const [x, y] = placeOf(sighting);
      sheet.box(x - 1, y - 1, 2, 2, INK.text, 0.25 + 0.6 * sighting.strength);
    }
    for (const stroke of strokes(placed(node.paths), node)) {
      sheet.line(stroke.map(placeOf), tintOf(stroke.at(-1).label), { width: 2.5, alpha: 0.9 });
    }
  });
  for (const angle of multiples(0, 360, 90)) sheet.side(`${angle}°`, yOf(angle));
  say(panel.querySelector("small"), node.hasCompass ? "compass" : "azimuth");
  showSpans(panel, station);
}

/** The runs of each track that have no pause, change of label or wrap at 360°. */
function strokes(points, node) {
  const all = [];
  const open = new Map();
  for (const point of points) {
    const last = open.get(point.id)?.at(-1);
    const joined =
      last &&
      point.t - last.t < PAUSE_S &&
      Math.abs(node.angleOf(point) - node.angleOf(last)) < 180;
    if (!joined || (isNamed(last.label) && last.label !== point.label)) {
      all.push(joined ? [last] : []);
      open.set(point.id, all.at(-1));
    }
    open.get(point.id).push(point);
  }
  return all;
}

export function showRange(panel, node, { spanS }) {
  const { range } = node;
  const ranges = node.ranges.since(node.t - spanS);
  const fresh = node.isFresh(range);
  say(panel.querySelector("b"), fresh ? metres(range.range_m) : "—");
  const interval = `${metres(range.low_m)} to ${metres(range.high_m)}`;
  say(panel.querySelector(".figure span"), fresh ? interval : "no source");

  const sheet = new Sheet(panel, MARGINS);
  const xOf = timeAxis(sheet, node, spanS);
  const farthestM = ranges.reduce((most, each) => Math.max(most, each.range_m), 1);
  const stepM = roundStep(1.1 * farthestM, Math.max(sheet.height / 20, 2));
  const topM = Math.ceil((1.1 * farthestM) / stepM) * stepM;
  const yOf = (m) => sheet.bottom - (m / topM) * sheet.height;
  sheet.within(() => {
    for (const m of multiples(stepM, topM, stepM)) sheet.across(yOf(m));
    for (const { t, range_m: m, low_m: lowM, high_m: highM } of ranges) {
      sheet.box(xOf(t) - 2, yOf(highM), 2, yOf(lowM) - yOf(highM), INK.accent, 0.25);
      sheet.box(xOf(t) - 2, yOf(m) - 1, 2, 2, INK.accent);
    }
  });
  for (const m of multiples(0, topM, stepM)) {
    sheet.side(m >= 1000 ? `${brief(m / 1000)}km` : brief(m), yOf(m));
  }
}
