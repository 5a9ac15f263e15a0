// @ts-check
// One page of events, with the checked ones and the open one.

import { fillRows, INK, say, tintOf } from "../ink.js";
import { getElement, getTypedElement } from "./dom.js";
import { makeUrl } from "./filter.js";
import {
  formatConfidence,
  formatDuration,
  formatLocation,
  formatTime,
  getLabel,
} from "./format.js";

/** @import {StoredEvent} from "./api.js" */

export class EventList {
  /** @type {StoredEvent[]} */
  events = [];
  /** @type {StoredEvent | null} It need not be on this page. */
  openEvent = null;
  /** @type {Set<number>} */
  checkedNumbers = new Set();
  #lastCheckedIndex = 0;

  /** The index of the open event, or -1. */
  get openIndex() {
    return this.events.findIndex(({ number }) => number === this.openEvent?.number);
  }

  /** What a review applies to: the checked events, or else the open one. */
  get targets() {
    const checked = this.events.filter(({ number }) => this.checkedNumbers.has(number));
    return checked.length || !this.openEvent ? checked : [this.openEvent];
  }

  /** Replaces events by their newer versions. @param {StoredEvent[]} updatedEvents */
  updateEvents(updatedEvents) {
    const byNumber = new Map(updatedEvents.map((event) => [event.number, event]));
    this.events = this.events.map((event) => byNumber.get(event.number) ?? event);
    this.openEvent &&= byNumber.get(this.openEvent.number) ?? this.openEvent;
  }

  /** With `isRange`, also sets the rows back to the last toggled one. @param {number} index */
  toggleChecked(index, isRange = false) {
    const isChecked = !this.checkedNumbers.has(this.events[index].number);
    const anchor = isRange ? this.#lastCheckedIndex : index;
    const rows = this.events.slice(Math.min(anchor, index), Math.max(anchor, index) + 1);
    for (const { number } of rows) this.checkedNumbers[isChecked ? "add" : "delete"](number);
    this.#lastCheckedIndex = index;
  }

  toggleAllChecked() {
    const isComplete = this.checkedNumbers.size === this.events.length;
    this.checkedNumbers = new Set(isComplete ? [] : this.events.map(({ number }) => number));
  }

  renderRows() {
    fillRows(getElement("#results ol"), "row", this.events, (row, event, index) => {
      const checkbox = getTypedElement("input", HTMLInputElement, row);
      const isRejected = event.review === "rejected";
      const details = [formatConfidence(event), formatDuration(event), formatLocation(event)];
      Object.assign(row.dataset, { index, review: event.review ?? "" });
      row.setAttribute("aria-current", String(index === this.openIndex));
      row.style.setProperty("--tint", tintOf(getLabel(event), INK.text));
      checkbox.checked = this.checkedNumbers.has(event.number);
      checkbox.ariaLabel = `Select event ${event.number}`;
      getTypedElement("a", HTMLAnchorElement, row).href = makeUrl({ event: event.number });
      say(getElement("time", row), formatTime(event));
      say(getElement("b", row), isRejected ? "" : (getLabel(event) ?? "sound"));
      const isOverruled = isRejected || getLabel(event) !== event.label;
      say(getElement("s", row), isOverruled ? (event.label ?? "sound") : "");
      say(getElement(".state", row), event.review ?? "");
      say(getElement("small", row), details.filter(Boolean).join(" · "));
    });
    getTypedElement("#select-all", HTMLInputElement).checked =
      this.events.length > 0 && this.checkedNumbers.size === this.events.length;
  }
}
