// @ts-check
// The page's state, which is its URL's query, and the form that edits it.

import { getTypedElement } from "./dom.js";

/** @typedef {Record<string, string | number | null>} UrlChanges null or "" removes a parameter */

export const form = getTypedElement("#filter", HTMLFormElement);

const fields = [...form.querySelectorAll("input"), ...form.querySelectorAll("select")];
const criteria = fields.filter(({ name }) => name !== "store");

/** @param {string} name */
export function getParameter(name) {
  return new URLSearchParams(location.search).get(name);
}

/** Returns this page's URL with `changes`. @param {UrlChanges} changes */
export function makeUrl(changes) {
  const url = new URL(location.href);
  for (const [name, value] of Object.entries(changes)) {
    if (value === null || value === "") url.searchParams.delete(name);
    else url.searchParams.set(name, String(value));
  }
  return url.href;
}

/** @returns {UrlChanges} */
export function getEmptyFilter() {
  return Object.fromEntries(criteria.map(({ name }) => [name, null]));
}

/** Returns the filter as the server's query, which has Unix times in place of local ones. */
export function makeQuery() {
  const query = new URLSearchParams();
  for (const { name, type } of criteria) {
    const value = getParameter(name);
    if (!value) continue;
    if (type !== "datetime-local") query.set(name, value);
    else query.set(`${name}_s`, String(parseLocalTime(value) / 1000));
  }
  return query;
}

/** Returns Unix milliseconds; a date alone is local midnight. @param {string} text */
function parseLocalTime(text) {
  const timeMs = Date.parse(text.includes("T") ? text : `${text}T00:00`);
  if (Number.isNaN(timeMs)) throw new Error(`'${text}' is not a time; write 2026-05-31T22:00`);
  return timeMs;
}

/** Formats `date` as the value of a datetime-local input. @param {Date} date */
export function formatLocalTime(date) {
  return new Date(date.getTime() - 60e3 * date.getTimezoneOffset()).toISOString().slice(0, 16);
}

/** Copies the URL's filter to the form, except to a field that is being typed in. */
export function showFilter() {
  for (const field of criteria) {
    if (field instanceof HTMLInputElement && field === document.activeElement) continue;
    const value = getParameter(field.name) ?? "";
    const isDate = field.type === "datetime-local" && value && !value.includes("T");
    field.value = isDate ? `${value}T00:00` : value;
  }
}

/** Sets the options of the select `name`. @param {string} name @param {string[]} values */
export function showChoices(name, values) {
  const current = getParameter(name) ?? "";
  const options = [...new Set(["", ...values, current])].map(
    (value) => new Option(value || "any", value, false, value === current),
  );
  getTypedElement(`[name=${name}]`, HTMLSelectElement, form).replaceChildren(...options);
}
