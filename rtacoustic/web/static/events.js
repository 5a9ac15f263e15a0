// The most recent events of all nodes: those received live, merged with those in the stores.

import { clock, duration, fillRows, fixed, INK, say, tintOf } from "./ink.js";
import { fetchJson } from "./review/api.js";
import { formatLocation, getLabel } from "./review/format.js";

const MAX_EVENT_COUNT = 100;
const INTERRUPTION_MARGIN_S = 0.25; // an event that ends this close to a stop was cut by it

export class RecentEvents {
  #events = new Map(); // by stream and id
  #storeVersion = null;

  get size() {
    return this.#events.size;
  }

  /** Returns the events, newest first. */
  listEvents() {
    return [...this.#events.values()].reverse().sort((a, b) => b.timeMs - a.timeMs);
  }

  /** Adds an `event` message. An end is final, since a stored row may be older than a message. */
  addEvent(event) {
    const key = `${event.node} ${event.stream} ${event.id}`;
    const known = this.#events.get(key);
    const isOutdated = known?.phase === "end" && event.phase !== "end";
    const timeMs = event.time ? Date.parse(event.time) : (known?.timeMs ?? 0);
    this.#events.set(key, { ...known, ...(isOutdated ? {} : event), key, timeMs });
    if (this.size > MAX_EVENT_COUNT) this.#events.delete(this.listEvents().at(-1).key);
  }

  /** Marks the events that the `stopping` status of a daemon cuts short. */
  markInterrupted({ stream, end_s: stopS }) {
    for (const event of this.#events.values()) {
      if (event.stream === stream && stopS - event.end_s < INTERRUPTION_MARGIN_S) {
        event.interrupted = true;
      }
    }
  }

  /** Merges the stores' newest events, if a daemon has stored more since the last call. */
  async loadStoredEvents(nodes) {
    const version = nodes.map(({ status }) => `${status?.store?.total} ${status?.stream}`).join();
    if (version === this.#storeVersion) return;
    this.#storeVersion = version;
    for (const { id } of (await fetchJson("api/stores")).stores) {
      const { events } = await fetchJson(`api/stores/${id}/events?limit=${MAX_EVENT_COUNT}`);
      for (const row of events.reverse()) {
        const link = `review.html?store=${id}&event=${row.number}`;
        const phase = row.ended ? "end" : "continue";
        this.addEvent({ ...row, phase, end_s: row.start_s + row.duration_s, link });
      }
    }
  }
}

export function showEvents(panel, _, station) {
  fillRows(panel.querySelector("ol"), "event", station.events.listEvents(), (row, event) => {
    const [time, name, length, details] = row.children;
    const source = station.nodes.find(({ up, status }) => up && status?.stream === event.stream);
    const isOpen = event.phase !== "end";
    const isInterrupted = isOpen ? !source : event.interrupted;
    const endS = Math.max(event.end_s, isOpen && source ? source.status.end_s : 0);
    say(time, event.time ? formatTime(new Date(event.time)) : `${fixed(event.start_s, 1)} s`);
    say(name.firstChild, getLabel(event) ?? "sound");
    say(length, isInterrupted ? "interrupted" : duration(endS - event.start_s));
    say(details, listDetails(event, station).join(" · "));
    if (event.link) name.firstChild.href = event.link;
    else name.firstChild.removeAttribute("href");
    row.classList.toggle("sounding", isOpen && !isInterrupted);
    row.style.setProperty("--tint", tintOf(getLabel(event), INK.text));
  });
}

/** Returns the time, with the date on a second line unless it is today. */
function formatTime(date) {
  if (date.toDateString() === new Date().toDateString()) return clock(date);
  return `${clock(date)}\n${date.toLocaleDateString(undefined, { month: "short", day: "numeric" })}`;
}

function listDetails(event, station) {
  const node = station.nodes.length > 1 && event.node;
  return [node, formatLocation(event), `peak ${fixed(event.peak_db)} dB`].filter(Boolean);
}
