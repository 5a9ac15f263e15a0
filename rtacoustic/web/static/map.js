// The plan: microphones, bearings, fixes with their error circles, and labelled tracks.

import { brief, fixed, INK, isNamed, metres, say, shorten, tintOf } from "./ink.js";
import { multiples, roundStep, Sheet } from "./sheet.js";

const TRAIL_S = 20;
const FRESH_S = 1.5;
const FARTHEST = 4; // the view grows for fixes to at most this many times the arrays' spread

export function showMap(panel, chosen, station) {
  const world = station.hasWorld && (chosen.hasPose || chosen.isFusion || !chosen.hasPlaces);
  const nodes = world ? station.nodes.filter((node) => node.hasPose || node.isFusion) : [chosen];
  const layers = nodes.map((node) => layerOf(node, world, station.nowS));
  const sheet = new Sheet(panel, { left: 28, bottom: 16 });
  const view = viewOf(sheet, layers);
  sheet.within(() => {
    drawGrid(sheet, view);
    for (const layer of layers) drawGround(sheet, view, layer, world);
    for (const layer of layers) drawSources(sheet, view, layer);
    for (const layer of layers) drawSensors(sheet, view, layer, world, layer.node === chosen);
  });
  for (const x of view.xs) sheet.foot(brief(x), view.at([x, 0])[0]);
  for (const y of view.ys) sheet.side(brief(y), view.at([0, y])[1]);
  const { newest } =
    layers.find(({ node }) => node.isFusion) ?? layers.find(({ node }) => node === chosen) ?? {};
  const isRotated = !world && chosen.hasCompass;
  const frame = world || isRotated ? "metres, north up" : "metres";
  say(panel.querySelector("small"), newest ? describe(newest, isRotated) : frame);
}

/** A rotated map's coordinates differ from the array's x and y, so they are named E and N. */
function describe({ place: [x, y], z_m: z, error_m: errorM }, isRotated) {
  const height = z ? ` · z ${fixed(z, 2)}` : "";
  const [xName, yName] = isRotated ? "EN" : "xy";
  return `${xName} ${fixed(x, 2)} · ${yName} ${fixed(y, 2)}${height} m ±${metres(errorM)}`;
}

/** One node's things, in the map's frame. */
function layerOf(node, world, nowS) {
  const { positions_m: positions, region_m: region, origin_m: origin } = node.status ?? {};
  const posed = world && node.hasPose;
  const turn = node.hasCompass ? ((90 - node.status.heading_deg) * Math.PI) / 180 : 0;
  const [east, north, up] = posed ? origin : [0, 0, 0];
  const [cos, sin] = [Math.cos(turn), Math.sin(turn)];
  const move = ([x, y]) => [east + cos * x - sin * y, north + sin * x + cos * y];
  const placed = (m) => ({
    ...m,
    place: move([m.x_m, m.y_m]),
    z_m: m.z_m == null ? null : m.z_m + up,
    ageS: nowS - m.heardS,
  });
  const sensors = (positions ?? (posed ? [[0, 0]] : [])).map(move);
  const sources = node.isHearing ? node.sources : [];
  const fixes = node.fixes.map(placed).filter(({ ageS }) => ageS < TRAIL_S);
  const tracks = sources.filter((source) => source.x_m != null).map(placed);
  const latest = fixes.filter(({ t, ageS }) => t === fixes.at(-1).t && ageS < FRESH_S);
  const corners = [
    [0, 0],
    [1, 0],
    [1, 1],
    [0, 1],
    [0, 0],
  ];
  return {
    node,
    sensors,
    centre: [0, 1].map((axis) => sensors.reduce((sum, s) => sum + s[axis], 0) / sensors.length),
    outline: region ? corners.map(([i, j]) => move([region.x[i], region.y[j]])) : [],
    rays: sources
      .filter((source) => source.azimuth_deg != null)
      .map((source) => ({ ...source, turn: turn + (source.azimuth_deg * Math.PI) / 180 })),
    fixes,
    current: tracks.length ? tracks : latest,
    // A track outlives its sound, so the most recently heard source is the present one.
    newest: [...tracks, ...latest].sort((a, b) => (b.heardT ?? b.t) - (a.heardT ?? a.t))[0],
  };
}

function boundsOf(places) {
  return [0, 1].map((axis) => {
    const values = places.map((place) => place[axis]);
    return values.length ? [Math.min(...values), Math.max(...values)] : [0, 0];
  });
}

/** A scale that shows the arrays and the fixes, and that changes only by whole steps. */
function viewOf(sheet, layers) {
  const fixedPlaces = layers.flatMap(({ sensors, outline }) => [...sensors, ...outline]);
  const base = boundsOf(fixedPlaces);
  const spreadM = Math.max(...base.map(([low, high]) => high - low), 0.1);
  const isNear = (place) =>
    Math.hypot(place[0] - base[0][0], place[1] - base[1][0]) < FARTHEST * spreadM;
  const moving = layers.flatMap(({ fixes }) => fixes.map(({ place }) => place));
  const shown = fixedPlaces.length ? moving.filter(isNear) : moving;
  const snapM = roundStep(spreadM, 10);
  const [[west, east], [south, north]] = boundsOf([...fixedPlaces, ...shown]).map(([low, high]) => [
    (Math.floor(low / snapM) - 1) * snapM,
    (Math.ceil(high / snapM) + 1) * snapM,
  ]);
  const scale = Math.min(sheet.width / (east - west), sheet.height / (north - south));
  const [midX, midY] = [(west + east) / 2, (south + north) / 2];
  const [halfX, halfY] = [sheet.width / scale / 2, sheet.height / scale / 2];
  const stepM = roundStep(2 * halfX, sheet.width / 40);
  return {
    scale,
    at: ([x, y]) => [
      sheet.left + (x - midX + halfX) * scale,
      sheet.bottom - (y - midY + halfY) * scale,
    ],
    xs: multiples(midX - halfX, midX + halfX, stepM),
    ys: multiples(midY - halfY, midY + halfY, stepM),
  };
}

function drawGrid(sheet, view) {
  for (const x of view.xs) sheet.down(view.at([x, 0])[0], INK.line, 0.7);
  for (const y of view.ys) sheet.across(view.at([0, y])[1], INK.line, 0.7);
}

/** The region, and among several nodes each bearing with its error. */
function drawGround(sheet, view, { node, outline, rays, centre, sensors }, world) {
  sheet.area(outline.map(view.at), INK.accent, 0.03);
  sheet.line(outline.map(view.at), INK.rule, { dash: [4, 4] });
  if (!world || !sensors.length) return;
  const [x, y] = view.at(centre);
  const reach = sheet.width + sheet.height;
  const toward = (turn) => [x + reach * Math.cos(turn), y - reach * Math.sin(turn)];
  for (const ray of rays) {
    const { turn, label, error_deg: error } = ray;
    const presence = node.presenceOf(ray);
    const spread = (Math.min(error ?? 0, 30) * Math.PI) / 180;
    sheet.area(
      [[x, y], toward(turn - spread), toward(turn + spread)],
      tintOf(label),
      0.06 * presence,
    );
    sheet.line([[x, y], toward(turn)], tintOf(label), { alpha: 0.45 * presence });
  }
}

function drawSources(sheet, view, { fixes, current }) {
  for (const { place, label, ageS } of fixes) {
    sheet.disc(...view.at(place), 1.8, tintOf(label), 0.7 * (1 - ageS / TRAIL_S));
  }
  for (const { place, label, id, error_m: errorM } of current) {
    const [x, y] = view.at(place);
    const [colour, radius] = [tintOf(label), Math.min(errorM * view.scale, 4 * sheet.width)];
    sheet.disc(x, y, radius, colour, 0.14);
    sheet.ring(x, y, radius, colour, 0.8);
    sheet.disc(x, y, 5.5, INK.well);
    sheet.disc(x, y, 4, colour);
    const name = isNamed(label) ? shorten(label) : id && `#${id}`;
    if (name) sheet.tag(name, x, y - Math.min(Math.max(radius, 5), 30) - 11, colour);
  }
}

function drawSensors(sheet, view, { node, sensors, centre }, world, isChosen) {
  if (!sensors.length) return;
  const [x, y] = view.at(centre);
  const places = sensors.map(view.at);
  const spread = Math.max(...places.map(([u, v]) => Math.hypot(u - x, v - y)));
  const colour = node.up ? INK.text : INK.fault;
  if (spread < 9) {
    sheet.disc(x, y, 8, INK.panel);
    sheet.ring(x, y, 8, colour, isChosen ? 1 : 0.5);
  }
  places.forEach(([u, v], i) => {
    const ok = (node.status.channels[i] ?? "ok") === "ok";
    const grow = spread < 9 ? 4 / Math.max(spread, 1e-9) : 1; // a small array is drawn enlarged
    sheet.disc(
      x + grow * (u - x),
      y + grow * (v - y),
      spread < 9 ? 1.3 : 3.5,
      ok ? colour : INK.fault,
    );
    if (spread > 40 && places.length <= 8) sheet.text(String(i + 1), u + 9, v - 9);
  });
  if (world) sheet.tag(shorten(node.name), x, y + 20, isChosen ? INK.text : INK.dim);
}
