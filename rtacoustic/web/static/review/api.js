// @ts-check
// Requests to the server's store routes.

/**
 * @typedef {"unreviewed" | "confirmed" | "relabelled" | "rejected"} ReviewState
 * @typedef {{number: number, review: ReviewState, label: string | null}} Review
 * @typedef {"confidence" | "low_hz" | "high_hz" | "snr_db" | "azimuth_deg" | "compass_deg" |
 *   "alternate_azimuth_deg" | "x_m" | "y_m" | "clip_offset_s"} NullableNumberColumn
 * @typedef {Record<NullableNumberColumn, number | null> &
 *   Record<"time" | "label" | "review_label" | "clip" | "file", string | null> &
 *   Record<"number" | "start_s" | "duration_s" | "peak_db", number> &
 *   {review: ReviewState | null, node: string, ended: boolean, interrupted: boolean}} StoredEvent
 * @typedef {{count: number, offset: number, events: StoredEvent[]}} EventPage
 * @typedef {Record<"hour_starts_s" | "hour_counts" | "sector_counts", number[]> &
 *   Record<"labels" | "nodes", string[]> &
 *   {reviews: Record<ReviewState, number>, is_compass: boolean}} Summary
 */

/**
 * Returns a successful response, or throws an Error with the server's message.
 * @param {string} url
 * @param {RequestInit} [options]
 */
export async function sendRequest(url, options) {
  const response = await fetch(url, options).catch((error) => {
    throw error instanceof TypeError ? new Error("The web server does not respond.") : error;
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

/**
 * @template T
 * @param {string} url
 * @param {RequestInit} [options]
 * @returns {Promise<T>}
 */
export async function fetchJson(url, options) {
  return (await sendRequest(url, options)).json();
}

/**
 * Saves `reviews` atomically; returns the reviews that they replace, and the updated events.
 * @param {string} storeUrl
 * @param {Review[]} reviews
 * @returns {Promise<{previous: Review[], events: StoredEvent[]}>}
 */
export function saveReviews(storeUrl, reviews) {
  return fetchJson(`${storeUrl}/reviews`, {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify(reviews),
    referrerPolicy: "same-origin", // with no-referrer, some browsers send `Origin: null`
  });
}
