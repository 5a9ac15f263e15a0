// The time axis that the scrolling panels share.

import { fillRows, say } from "./ink.js";
import { multiples } from "./sheet.js";
import { SPANS_S } from "./station.js";

export const MARGINS = { left: 34, bottom: 16 };

const STEPS_S = [5, 10, 15, 30, 60, 120, 300];

const spoken = (s) => (s % 60 ? `${s} s` : `${s / 60} min`);

/** Ages to mark, each with its words. */
export function ages(spanS, most) {
  const stepS = STEPS_S.find((step) => spanS / step <= most) ?? spanS;
  return multiples(0, spanS, stepS).map((s) => [s, s ? `−${spoken(s)}` : "now"]);
}

/** Labels the bottom of a sheet with ages, and returns the x of any time. */
export function timeAxis(sheet, node, spanS) {
  const xOf = (t) => sheet.right - ((node.t - t) / spanS) * sheet.width;
  for (const [s, words] of ages(spanS, sheet.width / 80)) sheet.foot(words, xOf(node.t - s));
  return xOf;
}

export function showSpans(panel, station) {
  fillRows(panel.querySelector(".spans"), "span", SPANS_S, (button, spanS) => {
    say(button, spoken(spanS));
    button.setAttribute("aria-pressed", spanS === station.spanS);
    button.onclick ??= () => (station.spanS = spanS);
  });
}
