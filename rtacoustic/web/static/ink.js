// Colours, words and rows. Text from a daemon only ever reaches the page as text.

const style = getComputedStyle(document.documentElement);
const NAMES = [
  "panel",
  "well",
  "line",
  "rule",
  "dim",
  "text",
  "accent",
  "warning",
  "fault",
  "mono",
  "sans",
];
export const INK = Object.fromEntries(
  NAMES.map((n) => [n, style.getPropertyValue(`--${n}`).trim()]),
);

/** Whether a label names a sound. */
export function isNamed(label) {
  return Boolean(label) && label !== "unknown" && label !== "background";
}

/** A label's colour is a hash (FNV-1a) of its text, so it is the same in every browser. */
export function tintOf(label, otherwise = INK.accent) {
  if (!isNamed(label)) return otherwise;
  let hash = 0x811c9dc5;
  for (const character of label)
    hash = Math.imul(hash ^ character.codePointAt(0), 0x01000193) >>> 0;
  return `hsl(${(hash >>> 15) % 360} 85% ${66 + 6 * (hash % 3)}%)`;
}

export function say(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/**
 * Makes a list hold one copy of a template for each item, reusing those that it has.
 * @template T
 * @param {Element} list
 * @param {string} templateId
 * @param {T[]} items
 * @param {(row: HTMLElement, item: T, index: number) => void} fill
 */
export function fillRows(list, templateId, items, fill) {
  while (list.children.length > items.length) list.lastElementChild.remove();
  const { firstElementChild: template } = document.getElementById(templateId).content;
  while (list.children.length < items.length) list.append(template.cloneNode(true));
  for (const [i, item] of items.entries()) fill(list.children[i], item, i);
}

export const fixed = (value, digits = 0) =>
  (Number(value.toFixed(digits)) + 0).toFixed(digits).replace("-", "−");
export const brief = (value) => String(Number(value.toPrecision(3))).replace("-", "−");
export const percent = (share) => `${Math.round(100 * share)}%`;
export const degrees = (angle) => `${Math.round(angle) % 360}°`;
export const hertz = (hz) => (hz >= 1000 ? `${brief(hz / 1000)}k` : brief(hz));
export const shorten = (text, most = 18) =>
  text.length > most ? `${text.slice(0, most - 1)}…` : text;

export function metres(m) {
  return m >= 1000
    ? `${(m / 1000).toFixed(2)} km`
    : m >= 1
      ? `${brief(m)} m`
      : `${fixed(100 * m)} cm`;
}

export function duration(s) {
  if (s < 60) return `${s < 10 ? s.toFixed(1) : Math.floor(s)} s`;
  return s < 3600 ? `${Math.floor(s / 60)} min` : `${brief(s / 3600)} h`;
}

export function clock(date) {
  return date.toTimeString().slice(0, 8);
}
