// The bearing dial: north up where there is a heading, otherwise +x to the right.

import { degrees, fixed, INK, isNamed, say, shorten, tintOf } from "./ink.js";
import { multiples, Sheet } from "./sheet.js";

const GLOW_S = 12;
const POINTS = { 0: "N", 90: "E", 180: "S", 270: "W" };
const HUB = 0.42; // of the radius, kept for the figures

export function showDial(panel, node) {
  const sheet = new Sheet(panel);
  const [x, y] = [sheet.width / 2, sheet.height / 2];
  const radius = Math.min(x, y) - 22;
  // The place at a shown angle, and at a share of the radius.
  const at = (angle, share) => {
    const turn = ((node.hasCompass ? 90 - angle : angle) * Math.PI) / 180;
    return [x + share * radius * Math.cos(turn), y - share * radius * Math.sin(turn)];
  };
  sheet.disc(x, y, radius, INK.well);
  drawScale(sheet, node, at, radius);
  drawGlow(sheet, node, at);
  const sources = node.sources;
  const pointing = sources.filter((source) => source.azimuth_deg != null);
  for (const source of pointing) {
    drawNeedle(sheet, node, source, at);
    if (source.alternate_azimuth_deg != null) drawAlternate(sheet, node, source, at);
  }
  for (const source of pointing.filter(({ label }) => isNamed(label))) {
    const [tagX, tagY] = at(node.angleOf(source), 0.68);
    sheet.tag(shorten(source.label), tagX, tagY - 14, tintOf(source.label));
  }
  sheet.disc(x, y, HUB * radius, INK.panel);
  sheet.ring(x, y, HUB * radius, INK.rule);
  const [clearest] = [...sources].sort((a, b) => node.presenceOf(b) - node.presenceOf(a));
  drawFigures(sheet, node, clearest, radius);
  const frame = node.hasCompass ? "compass" : "azimuth from +x";
  const doubt = { aliased: "aliased", cone: "or its mirror image" }[clearest?.ambiguity];
  say(panel.querySelector("small"), sources.length && doubt ? `${frame} · ${doubt}` : frame);
}

function drawScale(sheet, node, at, radius) {
  sheet.ring(...at(0, 0), radius, INK.rule);
  sheet.ring(...at(0, 0), 0.7 * radius, INK.line);
  for (const angle of multiples(0, 358, 2)) {
    const [inner, colour] =
      angle % 30 === 0 ? [0.93, INK.dim] : [angle % 10 ? 0.98 : 0.955, INK.rule];
    sheet.line([at(angle, inner), at(angle, 1)], colour);
  }
  for (const angle of multiples(0, 330, 30)) {
    sheet.line([at(angle, HUB), at(angle, 0.93)], INK.line, { alpha: angle % 90 ? 0.5 : 1 });
    const words = (node.hasCompass && POINTS[angle]) || String(angle);
    sheet.text(words, ...at(angle, 1 + 13 / radius), { colour: angle % 90 ? INK.dim : INK.text });
  }
}

/** Where sounds came from lately, fading like a radar's screen. */
function drawGlow(sheet, node, at) {
  for (const sighting of node.sightings.since(node.t - GLOW_S)) {
    const angle = node.angleOf(sighting);
    if (angle == null) continue;
    const alpha = 0.55 * (1 - (node.t - sighting.t) / GLOW_S) ** 2;
    sheet.line([at(angle, 0.84), at(angle, 0.91)], INK.accent, { width: 2, alpha });
  }
}

function drawNeedle(sheet, node, source, at) {
  const angle = node.angleOf(source);
  const colour = tintOf(source.label);
  const alpha = 0.3 + 0.7 * node.presenceOf(source);
  const spread = Math.max(source.error_deg ?? 0, 0.5);
  const rim = multiples(-1, 1, 0.05).map((share) => at(angle + share * spread, 1));
  sheet.area([at(angle, 0), ...rim], colour, 0.22 * alpha);
  sheet.line([at(angle, HUB), at(angle, 0.95)], colour, { width: 2, alpha });
  sheet.area([at(angle, 1), at(angle - 2.6, 0.91), at(angle + 2.6, 0.91)], colour, alpha);
}

/** A fainter needle at the other azimuth that fits. */
function drawAlternate(sheet, node, source, at) {
  const angle = node.angleOf({ azimuth_deg: source.alternate_azimuth_deg });
  const alpha = 0.2 + 0.3 * node.presenceOf(source);
  sheet.line([at(angle, HUB), at(angle, 0.95)], tintOf(source.label), { width: 2, alpha });
  sheet.text("or", ...at(angle + 7, 0.78));
}

function drawFigures(sheet, node, source, radius) {
  const [x, y] = [sheet.width / 2, sheet.height / 2];
  const size = Math.max(0.25 * radius, 12);
  const font = `300 ${size}px ${INK.sans}`;
  if (!source) return sheet.text("quiet", x, y, { font: `300 ${0.5 * size}px ${INK.sans}` });
  const { elevation_deg: elevation, error_deg: error } = source;
  const angle = node.angleOf(source);
  sheet.text(angle == null ? "—" : degrees(angle), x + 0.12 * size, y, { colour: INK.text, font });
  if (error != null) sheet.text(`±${fixed(error, error < 10 ? 1 : 0)}°`, x, y + 0.5 * size + 9);
  if (elevation != null) sheet.text(`elev ${fixed(elevation)}°`, x, y - 0.5 * size - 10);
}
