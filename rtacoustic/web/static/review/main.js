// @ts-check
// Loads what the URL names, and handles the review commands.

import { say } from "../ink.js";
import { fetchJson, saveReviews } from "./api.js";
import { showCharts } from "./charts.js";
import { showDetail, togglePlayback } from "./detail.js";
import { clearError, getElement, getTypedElement, showError } from "./dom.js";
import * as filter from "./filter.js";
import { EventList } from "./list.js";

/** @import {EventPage, Review, ReviewState, Summary} from "./api.js" */

const STORE_RETRY_MS = 2000;

const list = new EventList();
const labelInput = getTypedElement("#new-label", HTMLInputElement);
const olderLink = getTypedElement("#older", HTMLAnchorElement);
const storeSelect = getTypedElement("[name=store]", HTMLSelectElement);
/** @type {{storeUrl: string, reviews: Review[]}[]} */
const undoStack = [];
let storeUrl = "";
let pageRangeText = "";
let pendingCommands = Promise.resolve();

/**
 * Runs `command` after the earlier ones, so that fast key presses each act on their own event.
 * @param {() => unknown} command
 */
function enqueueCommand(command) {
  pendingCommands = pendingCommands.then(command).then(clearError, showError).then(renderPage);
}

function renderPage() {
  list.renderRows();
  showDetail(storeUrl, list.openEvent);
  for (const id of ["confirm", "reject", "relabel"]) {
    getElement(`#${id}`).toggleAttribute("disabled", !list.targets.length);
  }
  getElement("#undo").toggleAttribute("disabled", !undoStack.length);
}

async function loadPage() {
  /** @type {{stores: {id: number, name: string}[], has_live_view: boolean}} */
  const { stores, has_live_view: hasLiveView } = await fetchJson("api/stores");
  getElement("#live-link").hidden = !hasLiveView;
  Object.assign(list, { events: [], openEvent: null, checkedNumbers: new Set() });
  if (!stores.length) {
    setTimeout(enqueueCommand, STORE_RETRY_MS, loadPage);
    throw new Error(
      "No event store is known. Set store.directory for a daemon on this machine, or start " +
        "`rtacoustic web` with --store DIRECTORY.",
    );
  }
  storeSelect.replaceChildren(...stores.map(({ id, name }) => new Option(name, String(id))));
  storeSelect.value = filter.getParameter("store") ?? String(stores[0].id);
  getElement("label:has([name=store])").hidden = stores.length < 2;
  storeUrl = `api/stores/${storeSelect.value || stores[0].id}`;
  filter.showFilter();
  await loadEvents();
  await loadSummary();
  const number = Number(filter.getParameter("event"));
  if (!number) return;
  list.openEvent = await fetchJson(`${storeUrl}/events/${number}`);
}

async function loadEvents() {
  const query = filter.makeQuery();
  getTypedElement("#export", HTMLAnchorElement).href = `${storeUrl}/events.csv?${query}`;
  const before = filter.getParameter("before");
  if (before) query.set("before", before);
  /** @type {EventPage} */
  const { count, offset, events } = await fetchJson(`${storeUrl}/events?${query}`);
  list.events = events;
  const [first, last, total] = [offset + 1, offset + events.length, count].map((value) =>
    value.toLocaleString(),
  );
  pageRangeText = events.length ? `${first}–${last} of ${total}` : "No event matches";
  olderLink.hidden = offset + events.length >= count;
  olderLink.href = filter.makeUrl({ before: events.at(-1)?.number ?? null, event: null });
  const newestLink = getTypedElement("#newest", HTMLAnchorElement);
  newestLink.hidden = !before;
  newestLink.href = filter.makeUrl({ before: null, event: null });
  getElement("#results ol").scrollTop = 0;
}

async function loadSummary() {
  const query = filter.makeQuery();
  query.set("utc_offset_s", String(-60 * new Date().getTimezoneOffset()));
  /** @type {Summary} */
  const summary = await fetchJson(`${storeUrl}/summary?${query}`);
  showCharts(summary, applyFilter);
  filter.showChoices("label", summary.labels);
  filter.showChoices("node", summary.nodes);
  getElement("#known-labels").replaceChildren(...summary.labels.map((text) => new Option(text)));
  const unreviewedText = `${summary.reviews.unreviewed.toLocaleString()} unreviewed`;
  say(getElement("#count"), `${pageRangeText}${list.events.length ? ` · ${unreviewedText}` : ""}`);
}

/** @param {string} url */
function navigateTo(url) {
  history.pushState(null, "", url);
  return loadPage();
}

/** @param {filter.UrlChanges} changes */
function applyFilter(changes) {
  enqueueCommand(() => navigateTo(filter.makeUrl({ ...changes, before: null, event: null })));
}

/** Opens the event at `index` of the page; -1 closes it. @param {number} index */
function openEventAt(index) {
  list.openEvent = list.events[index] ?? null;
  history.replaceState(null, "", filter.makeUrl({ event: list.openEvent?.number ?? null }));
  renderPage();
  getElement("#results ol").children[index]?.scrollIntoView({ block: "nearest" });
}

async function openNextEvent() {
  if (list.openIndex + 1 < list.events.length) return openEventAt(list.openIndex + 1);
  if (olderLink.hidden) return;
  await navigateTo(olderLink.href);
  openEventAt(0);
}

function openPreviousEvent() {
  openEventAt(Math.max(list.openIndex - 1, 0));
}

/** @param {ReviewState} state @param {string | null} label */
async function reviewTargets(state, label = null) {
  const reviews = list.targets.map((event) => {
    // Confirming accepts the label that is shown, which may be the user's.
    const keepsLabel = state === "confirmed" && event.review === "relabelled";
    if (keepsLabel)
      return { number: event.number, review: event.review, label: event.review_label };
    return { number: event.number, review: state, label };
  });
  if (!reviews.length) return;
  const { previous, events } = await saveReviews(storeUrl, /** @type {Review[]} */ (reviews));
  undoStack.push({ storeUrl, reviews: previous });
  list.updateEvents(events);
  showOutcome(reviews.length, state);
  if (list.checkedNumbers.size) list.checkedNumbers.clear();
  else if (list.openIndex >= 0) await openNextEvent();
  await loadSummary();
}

async function undoReview() {
  const entry = undoStack.at(-1);
  if (!entry) return;
  const { events } = await saveReviews(entry.storeUrl, entry.reviews);
  undoStack.pop();
  showOutcome(events.length, "restored");
  if (entry.storeUrl !== storeUrl) return;
  list.updateEvents(events);
  const index = list.events.findIndex(({ number }) => number === events[0].number);
  if (events.length === 1 && index >= 0) openEventAt(index);
  await loadSummary();
}

/** @param {number} eventCount @param {string} participle */
function showOutcome(eventCount, participle) {
  say(getElement("#outcome"), `${eventCount} event${eventCount === 1 ? "" : "s"} ${participle}`);
}

/** @param {() => void} changeSelection */
function updateSelection(changeSelection) {
  changeSelection();
  showOutcome(list.checkedNumbers.size, "selected");
  renderPage();
}

/** @type {Record<string, () => unknown>} */
const KEY_COMMANDS = {
  j: openNextEvent,
  arrowdown: openNextEvent,
  k: openPreviousEvent,
  arrowup: openPreviousEvent,
  c: () => reviewTargets("confirmed"),
  r: () => reviewTargets("rejected"),
  z: undoReview,
  x: () => list.openIndex >= 0 && updateSelection(() => list.toggleChecked(list.openIndex)),
  a: () => updateSelection(() => list.toggleAllChecked()),
  escape: () => openEventAt(-1),
};

addEventListener("keydown", (event) => {
  const key = event.key?.toLowerCase(); // autofill sends events without a key
  const target = /** @type {HTMLElement} */ (event.target);
  if (target.matches("input:not([type=checkbox]), select")) {
    if (key === "escape") target.blur();
    return;
  }
  if (event.altKey || ((event.ctrlKey || event.metaKey) && (key !== "z" || event.shiftKey))) return;
  if (key === "l") labelInput.select();
  else if (key === " " && !target.matches("audio, button, input, summary")) togglePlayback();
  else if (!Object.hasOwn(KEY_COMMANDS, key)) return;
  // A held key may move through the list, but not review all of it.
  else if (!(event.repeat && "crz".includes(key))) enqueueCommand(KEY_COMMANDS[key]);
  event.preventDefault();
});

for (const [id, key] of Object.entries({ confirm: "c", reject: "r", undo: "z", close: "escape" })) {
  const button = getElement(`#${id}`);
  button.onclick = ({ detail: clickCount }) => {
    if (clickCount) button.blur(); // after a pointer's click, Space plays rather than repeats it
    enqueueCommand(KEY_COMMANDS[key]);
  };
}

getElement("#actions").onsubmit = (event) => {
  event.preventDefault();
  const label = labelInput.value;
  /** @type {HTMLElement | null} */ (document.activeElement)?.blur();
  enqueueCommand(() => reviewTargets("relabelled", label));
};

getElement("#results").onclick = (event) => {
  const target = /** @type {HTMLElement} */ (event.target);
  const index = Number(target.closest("li")?.dataset.index ?? -1);
  const link = target.closest("a");
  if (target.id === "select-all") updateSelection(() => list.toggleAllChecked());
  else if (target.matches("input"))
    updateSelection(() => list.toggleChecked(index, event.shiftKey));
  if (!link || link.id === "export" || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  enqueueCommand(() => (index >= 0 ? openEventAt(index) : navigateTo(link.href)));
};

filter.form.onchange = ({ target }) => {
  const { name, value } = /** @type {HTMLInputElement} */ (target);
  if (filter.form.reportValidity()) applyFilter({ [name]: value });
};
getElement("#clear-filter").onclick = () => applyFilter(filter.getEmptyFilter());
getElement("#last-day").onclick = () =>
  applyFilter({ since: filter.formatLocalTime(new Date(Date.now() - 86400e3)), until: null });

const narrowScreen = matchMedia("(max-width: 1020px)");
const updateFilterPanel = () =>
  getElement("#filter-panel").toggleAttribute("open", !narrowScreen.matches);
narrowScreen.onchange = updateFilterPanel;
updateFilterPanel();
addEventListener("popstate", () => enqueueCommand(loadPage));
enqueueCommand(loadPage);
