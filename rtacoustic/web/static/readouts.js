// Class scores, the propeller, and levels with channel health.

import { fillRows, fixed, hertz, INK, percent, say, tintOf } from "./ink.js";
import { Sheet } from "./sheet.js";

const MOST_CLASSES = 6;
const MOST_TONALS = 4;
const TONAL_DB = 30;
const METER_DB = 90;
const BANDS_DB = 50;

export function showClasses(panel, node) {
  const { label, confidence, scores } = node.verdict;
  const fresh = node.isFresh(node.verdict);
  const known = fresh && label !== "unknown";
  const all = Object.entries(scores);
  // The likeliest few, but in the model's order, so that rows do not jump about.
  const likeliest = new Set([...all].sort((a, b) => b[1] - a[1]).slice(0, MOST_CLASSES));
  fillRows(
    panel.querySelector("ol"),
    "score",
    all.filter((each) => likeliest.has(each)),
    (row, [name, score]) => {
      say(row.firstChild, name);
      say(row.lastChild, percent(score));
      row.style.setProperty("--share", percent(score));
      row.style.setProperty("--tint", tintOf(name, INK.dim));
    },
  );
  panel.classList.toggle("doubtful", !known);
  const figure = panel.querySelector(".figure");
  figure.style.setProperty("--tint", fresh ? tintOf(label, INK.dim) : INK.dim);
  say(figure.firstChild, fresh ? label : "—");
  say(figure.lastChild, known ? `${percent(confidence)} sure` : "");
}

export function showSonar(panel, { sonar }) {
  const { shaft_hz: shaftHz, blades, tonals_hz: tonalsHz, tonals_db: tonalsDb } = sonar;
  const figure = panel.querySelector(".figure");
  figure.style.setProperty("--tint", shaftHz ? INK.text : INK.dim);
  say(figure.firstChild, shaftHz ? `${fixed(60 * shaftHz)} rpm` : "none");
  say(figure.lastChild, blades ? `${blades} blades` : "");
  const tonals = tonalsHz.map((hz, i) => ({ hz, db: tonalsDb[i] ?? 0 }));
  const strongest = tonals.sort((a, b) => b.db - a.db).slice(0, MOST_TONALS);
  strongest.sort((a, b) => a.hz - b.hz);
  fillRows(panel.querySelector("ol"), "score", strongest, (row, { hz, db }) => {
    say(row.firstChild, `${fixed(hz, 1)} Hz`);
    say(row.lastChild, `+${fixed(db)} dB`);
    row.style.setProperty("--share", percent(Math.min(db / TONAL_DB, 1)));
  });
}

export function showLevels(panel, { level, status }) {
  const healths = status?.channels ?? [];
  const channels = Array.from({ length: Math.max(healths.length, level?.rms_db.length ?? 0) });
  const topDb = meterTopDb(level);
  const share = (db) =>
    percent(db == null ? 0 : Math.min(Math.max(1 + (db - topDb) / METER_DB, 0), 1));
  fillRows(panel.querySelector("ol"), "channel", channels, (row, _, i) => {
    const [number, , figure, health] = row.children;
    const rmsDb = level?.rms_db[i];
    say(number, String(i + 1));
    say(figure, rmsDb == null ? "—" : fixed(rmsDb, 1));
    say(health, healths[i] ?? "");
    row.dataset.health = healths[i] ?? "ok";
    row.style.setProperty("--share", share(rmsDb));
    row.style.setProperty("--peak", share(level?.peak_db[i]));
  });
  say(panel.querySelector("small"), level?.reference ?? "");
  const bandsDb = level?.bands_db[Math.max(healths.indexOf("ok"), 0)] ?? [];
  panel.querySelector(".plot").hidden = !bandsDb.length;
  if (bandsDb.length) drawBands(panel, level.bands_hz, bandsDb);
}

/** Full scale or, with a calibration, a level that sound in that medium seldom passes. */
function meterTopDb(level) {
  if (level?.reference.includes("20 µPa")) return 110;
  return level?.reference.includes("1 µPa") ? 170 : 0;
}

function drawBands(panel, bandsHz, bandsDb) {
  const sheet = new Sheet(panel, { left: 32, top: 4, bottom: 16 });
  const topDb = 10 * Math.ceil(Math.max(...bandsDb.map((db) => db ?? -200)) / 10);
  const width = sheet.width / bandsHz.length;
  sheet.across(sheet.top);
  sheet.across(sheet.bottom, INK.rule);
  bandsHz.forEach((hz, i) => {
    const height = Math.max(1 + ((bandsDb[i] ?? -Infinity) - topDb) / BANDS_DB, 0) * sheet.height;
    sheet.box(
      sheet.left + i * width + 1,
      sheet.bottom - height,
      width - 2,
      height,
      INK.accent,
      0.6,
    );
    const decades = Math.log10(hz);
    if (Math.abs(decades - Math.round(decades)) < 0.02) {
      sheet.foot(hertz(10 ** Math.round(decades)), sheet.left + (i + 0.5) * width);
    }
  });
  sheet.side(fixed(topDb), sheet.top);
  sheet.side(fixed(topDb - BANDS_DB), sheet.bottom);
}
