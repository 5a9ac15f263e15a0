// @ts-check
// Text for a stored event. Each function returns "" for a value that the event lacks.

import { brief, degrees, duration, fixed, percent } from "../ink.js";

/** @import {StoredEvent} from "./api.js" */

const TIME_FORMAT = new Intl.DateTimeFormat(undefined, {
  dateStyle: "medium",
  timeStyle: "medium",
  hourCycle: "h23",
});

/** The user's label, or else the model's. @param {StoredEvent} event */
export function getLabel(event) {
  return event.review_label ?? event.label;
}

/** @param {StoredEvent} event */
export function formatTime({ time, file, node, start_s: startS }) {
  return time ? TIME_FORMAT.format(new Date(time)) : `${file ?? node} at ${fixed(startS, 1)} s`;
}

/** The length is a lower bound unless the end was heard. @param {StoredEvent} event */
export function formatDuration({ ended, interrupted, duration_s: durationS }) {
  return `${ended && !interrupted ? "" : "≥ "}${duration(durationS)}`;
}

/** @param {StoredEvent} event */
export function formatConfidence({ confidence }) {
  return confidence ? percent(confidence) : "";
}

/** @param {StoredEvent} event */
export function formatLocation(event) {
  const angleDeg = event.compass_deg ?? event.azimuth_deg;
  if (event.x_m !== null) return `${fixed(event.x_m, 1)}, ${fixed(event.y_m, 1)} m`;
  if (angleDeg === null) return "";
  if (event.alternate_azimuth_deg === null || event.azimuth_deg === null) return degrees(angleDeg);
  // The compass runs clockwise, and the azimuth anticlockwise.
  const sign = event.compass_deg === null ? 1 : -1;
  const alternateDeg = angleDeg + sign * (event.alternate_azimuth_deg - event.azimuth_deg);
  return `${degrees(angleDeg)} or ${degrees(alternateDeg + 720)}`;
}

/** @param {number} frequencyHz */
export function formatFrequency(frequencyHz) {
  return frequencyHz < 1000 ? `${brief(frequencyHz)} Hz` : `${brief(frequencyHz / 1000)} kHz`;
}

/** Returns the [name, value] pairs that `event` has values for. @param {StoredEvent} event */
export function formatFields(event) {
  const { low_hz: lowHz, high_hz: highHz, snr_db: snrDb } = event;
  const endNote = event.interrupted ? ", interrupted" : event.ended ? "" : ", no end stored";
  const hasBand = lowHz !== null && highHz !== null;
  return [
    ["model", `${event.label ?? ""} ${formatConfidence(event)}`.trim()],
    ["review", event.review ?? "unreviewed"],
    ["length", formatDuration(event) + endNote],
    ["band", hasBand ? `${formatFrequency(lowHz)} to ${formatFrequency(highHz)}` : ""],
    ["location", formatLocation(event)],
    ["peak", `${fixed(event.peak_db)} dB`],
    ["SNR", snrDb === null ? "" : `${fixed(snrDb)} dB`],
    ["node", event.node],
    ["file", event.file ?? ""],
  ].filter(([, value]) => value);
}
