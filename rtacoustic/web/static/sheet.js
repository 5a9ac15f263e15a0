// Drawing on a panel's canvas, in CSS pixels.

import { INK } from "./ink.js";

export const TURN = 2 * Math.PI;

/** A round step that cuts `extent` into at most `most` parts. */
export function roundStep(extent, most) {
  const power = 10 ** Math.floor(Math.log10(extent / most));
  return power * [1, 2, 5, 10].find((factor) => extent / (power * factor) <= most * 1.001);
}

/** The multiples of `step` from `low` to `high`. */
export function multiples(low, high, step) {
  const first = Math.ceil(low / step - 1e-6);
  const count = Math.floor(high / step + 1e-6) - first + 1;
  return Array.from({ length: Math.min(count, 400) }, (_, i) => (first + i) * step);
}

export class Sheet {
  #tags = [];

  /** Clears the canvas. The margins leave room for axes around the plot. */
  constructor(panel, { left = 0, top = 0, right = 0, bottom = 0 } = {}) {
    const canvas = panel.querySelector("canvas");
    const { clientWidth: width, clientHeight: height } = canvas;
    const [across, down] = [width, height].map((size) => Math.round(size * devicePixelRatio));
    if (canvas.width !== across) canvas.width = across;
    if (canvas.height !== down) canvas.height = down;
    this.pen = canvas.getContext("2d");
    this.pen.reset();
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    this.pen.lineJoin = "round";
    this.pen.imageSmoothingQuality = "high"; // or a narrow line could vanish on a small screen
    Object.assign(this, { left, top });
    this.width = Math.max(width - left - right, 1);
    this.height = Math.max(height - top - bottom, 1);
    this.right = left + this.width;
    this.bottom = top + this.height;
  }

  /** Darkens the plot, and keeps what `draw` draws within it. */
  within(draw) {
    const { pen, left, top, width, height } = this;
    pen.save();
    pen.beginPath();
    pen.roundRect(left, top, width, height, 3);
    pen.clip();
    this.box(left, top, width, height, INK.well);
    draw();
    pen.restore();
  }

  box(x, y, width, height, colour, alpha = 1) {
    Object.assign(this.pen, { fillStyle: colour, globalAlpha: alpha });
    this.pen.fillRect(x, y, width, height);
  }

  /** A hairline across the plot at `y`. */
  across(y, colour = INK.line, alpha = 1) {
    this.box(this.left, Math.round(y), this.width, 1, colour, alpha);
  }

  /** A hairline down the plot at `x`. */
  down(x, colour = INK.line, alpha = 1) {
    this.box(Math.round(x), this.top, 1, this.height, colour, alpha);
  }

  line(points, colour, { width = 1, alpha = 1, dash = [] } = {}) {
    this.#trace(points);
    Object.assign(this.pen, { strokeStyle: colour, lineWidth: width, globalAlpha: alpha });
    this.pen.setLineDash(dash);
    this.pen.stroke();
  }

  area(points, colour, alpha = 1) {
    this.#trace(points);
    Object.assign(this.pen, { fillStyle: colour, globalAlpha: alpha });
    this.pen.fill();
  }

  disc(x, y, radius, colour, alpha = 1) {
    this.pen.beginPath();
    this.pen.arc(x, y, Math.max(radius, 0), 0, TURN);
    Object.assign(this.pen, { fillStyle: colour, globalAlpha: alpha });
    this.pen.fill();
  }

  ring(x, y, radius, colour, alpha = 1) {
    this.pen.beginPath();
    this.pen.arc(x, y, Math.max(radius, 0), 0, TURN);
    Object.assign(this.pen, { strokeStyle: colour, lineWidth: 1, globalAlpha: alpha });
    this.pen.setLineDash([]);
    this.pen.stroke();
  }

  text(words, x, y, { colour = INK.dim, align = "center", font = `10px ${INK.mono}` } = {}) {
    Object.assign(this.pen, { font, textAlign: align, textBaseline: "middle" });
    Object.assign(this.pen, { fillStyle: colour, globalAlpha: 1 });
    this.pen.fillText(words, x, y);
  }

  /** A name on a dark plate, kept within the plot and above any that it would cover. */
  tag(words, x, y, colour) {
    const font = `600 11px ${INK.sans}`;
    this.pen.font = font;
    const half = this.pen.measureText(words).width / 2 + 5;
    x = Math.min(Math.max(x, this.left + half), this.right - half);
    const covers = (other) =>
      Math.abs(other.x - x) < other.half + half && Math.abs(other.y - y) < 16;
    while (this.#tags.some(covers)) y -= 8;
    y = Math.min(Math.max(y, this.top + 8), this.bottom - 8);
    this.#tags.push({ x, y, half });
    this.box(x - half, y - 8, 2 * half, 16, INK.well, 0.75);
    this.text(words, x, y + 0.5, { colour, font });
  }

  /** Labels the side axis at `y`. */
  side(words, y) {
    const inside = Math.min(Math.max(y, this.top + 6), this.bottom - 5);
    this.text(words, this.left - 6, inside, { align: "right" });
  }

  /** Labels the bottom axis at `x`. */
  foot(words, x) {
    const align = x < this.left + 8 ? "left" : x > this.right - 8 ? "right" : "center";
    this.text(words, x, this.bottom + 10, { align });
  }

  #trace(points) {
    this.pen.beginPath();
    for (const [x, y] of points) this.pen.lineTo(x, y);
  }
}
