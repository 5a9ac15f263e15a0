// @ts-check
// Counts by day, by local hour and by direction.

import { fillRows, say } from "../ink.js";
import { getElement, getTypedElement } from "./dom.js";
import { formatLocalTime } from "./filter.js";

/**
 * @import {Summary} from "./api.js"
 * @typedef {(changes: import("./filter.js").UrlChanges) => void} FilterCallback
 * @typedef {{title: string, count: number, onClick?: () => void}} Bar
 */

const DAY_MS = 86400e3;
const MIN_DAY_COUNT = 7;
const MAX_BAR_COUNT = 120; // over a longer time, a bar has several days
const ROSE_RADIUS = 48;

/** @param {Summary} summary @param {FilterCallback} applyFilter */
export function showCharts(summary, applyFilter) {
  const hourBars = Array.from({ length: 24 }, (_, hour) => ({ title: `${hour}:00`, count: 0 }));
  /** @type {Map<number, number>} by local date, in days since 1970 */
  const dayCounts = new Map();
  summary.hour_starts_s.forEach((startS, index) => {
    const [date, count] = [new Date(1000 * startS), summary.hour_counts[index]];
    const day = Date.UTC(date.getFullYear(), date.getMonth(), date.getDate()) / DAY_MS;
    hourBars[date.getHours()].count += count;
    dayCounts.set(day, (dayCounts.get(day) ?? 0) + count);
  });
  showBars("#hours", hourBars, ["0", "3", "6", "9", "12", "15", "18", "21"]);
  const dayBars = makeDayBars(dayCounts, applyFilter);
  const dayTicks = [dayBars[0]?.title.slice(0, 10), dayBars.at(-1)?.title.slice(-10)];
  showBars(
    "#days",
    dayBars,
    dayTicks.filter((text) => text !== undefined),
  );
  showRose(summary, applyFilter);
}

/**
 * @param {Map<number, number>} dayCounts in ascending order
 * @param {FilterCallback} applyFilter
 * @returns {Bar[]}
 */
function makeDayBars(dayCounts, applyFilter) {
  const days = [...dayCounts.keys()];
  if (!days.length) return [];
  const endDay = days[days.length - 1] + 1;
  const dayCount = Math.max(endDay - days[0], MIN_DAY_COUNT);
  const daysPerBar = Math.ceil(dayCount / MAX_BAR_COUNT);
  const barCount = Math.ceil(dayCount / daysPerBar);
  const firstDay = endDay - barCount * daysPerBar;
  const formatDay = (/** @type {number} */ day) =>
    formatLocalTime(new Date(1970, 0, 1 + day, 12)).slice(0, 10);
  const bars = Array.from({ length: barCount }, (_, index) => {
    const day = firstDay + index * daysPerBar;
    const [since, last, until] = [day, day + daysPerBar - 1, day + daysPerBar].map(formatDay);
    const title = since === last ? since : `${since} to ${last}`;
    return { title, count: 0, onClick: () => applyFilter({ since, until }) };
  });
  for (const [day, count] of dayCounts) {
    bars[Math.floor((day - firstDay) / daysPerBar)].count += count;
  }
  return bars;
}

/** @param {string} selector @param {Bar[]} bars @param {string[]} ticks */
function showBars(selector, bars, ticks) {
  const panel = getElement(selector);
  const maxCount = Math.max(0, ...bars.map(({ count }) => count));
  fillRows(getElement(".bars", panel), "bar", bars, (button, { title, count, onClick }) => {
    button.title = `${title}: ${count.toLocaleString()}`;
    button.style.setProperty("--height", count ? `max(${(100 * count) / maxCount}%, 2px)` : "0");
    button.onclick = onClick ?? null;
  });
  fillRows(getElement(".axis", panel), "tick", ticks, say);
  say(getElement("small", panel), maxCount ? `up to ${maxCount.toLocaleString()}` : "");
}

/**
 * Draws sectors whose areas are proportional to their counts, oriented like the live dial.
 * @param {Summary} summary
 * @param {FilterCallback} applyFilter
 */
function showRose({ sector_counts: counts, is_compass: isCompass }, applyFilter) {
  const panel = getElement("#rose");
  const maxCount = Math.max(...counts);
  panel.hidden = !maxCount;
  if (!maxCount) return;
  const sectors = counts.map((count, index) => {
    const [fromDeg, toDeg] = [index, index + 1].map((edge) => (360 * edge) / counts.length);
    const radius = ROSE_RADIUS * Math.sqrt(count / maxCount);
    const corners = [fromDeg + 0.5, toDeg - 0.5].map((angleDeg) => {
      const angleRad = ((isCompass ? 90 - angleDeg : angleDeg) * Math.PI) / 180;
      return `${radius * Math.cos(angleRad)} ${-radius * Math.sin(angleRad)}`;
    });
    const path = document.createElementNS("http://www.w3.org/2000/svg", "path");
    const title = document.createElementNS("http://www.w3.org/2000/svg", "title");
    title.textContent = `${fromDeg}° to ${toDeg}°: ${count.toLocaleString()}`;
    path.setAttribute("d", `M 0 0 L ${corners.join(" L ")} Z`);
    path.append(title);
    path.onclick = () => applyFilter({ from_deg: fromDeg, to_deg: toDeg });
    return path;
  });
  getTypedElement("g", SVGGElement, panel).replaceChildren(...sectors);
  const names = isCompass ? ["N", "E", "S", "W"] : ["+y", "+x", "−y", "−x"];
  for (const [index, text] of panel.querySelectorAll("text").entries()) say(text, names[index]);
  say(getElement("small", panel), isCompass ? "compass" : "azimuth");
}
