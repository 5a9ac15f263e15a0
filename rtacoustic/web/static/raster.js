// A spectrum's recent past as a grid of fixed size, which is written round and round.

const EMPTY = -32768;
const STEPS_A_DB = 8;
const LONGEST_GAP_S = 5; // that a slow line may be stretched over, to meet the last one

/** A table of 256 colours, as the 32-bit pixels of an ImageData. */
function gradient(...stops) {
  const pen = new OffscreenCanvas(256, 1).getContext("2d");
  const ramp = pen.createLinearGradient(0, 0, 256, 0);
  for (const [i, stop] of stops.entries()) ramp.addColorStop(i / (stops.length - 1), stop);
  pen.fillStyle = ramp;
  pen.fillRect(0, 0, 256, 1);
  return new Uint32Array(pen.getImageData(0, 0, 256, 1).data.buffer);
}

export const COLOURS = gradient(
  "#070a0e",
  "#0f1f3a",
  "#17466b",
  "#1f7f8c",
  "#4cbb9c",
  "#c4e39a",
  "#fff8dc",
);

export class Raster {
  #values;
  #newest = null; // the number of the last line, counted from t = 0
  #picture = null;
  #painted = null;
  #scale = null;

  /** A `fine` one has slow lines on an even axis; otherwise the axis is a square root. */
  constructor(spanS, topHz, fine) {
    Object.assign(this, { spanS, topHz, fine });
    [this.lines, this.cells] = fine ? [150, 1024] : [900, 320];
    this.#values = new Int16Array(this.lines * this.cells).fill(EMPTY);
    this.latest = new Float32Array(this.cells); // dB
  }

  /** How far along the frequency axis, from 0 to 1. */
  shareOf(hz) {
    return (hz / this.topHz) ** (this.fine ? 1 : 0.5);
  }

  add(message) {
    const [count, bins] = message.shape;
    const codes = atob(message.values.half_db);
    const lengthS = (message.end_s - message.start_s) / count;
    for (let i = 0; i < count; i++) {
      this.#resample((bin) => codes.charCodeAt(i * bins + Math.min(bin, bins - 1)), message);
      const t = message.t - (count - 1 - i) * lengthS;
      this.#write(t, Math.min(lengthS, LONGEST_GAP_S));
    }
    this.#painted = null;
  }

  /** Fills `latest`: with the highest of a cell's bins, or between two where it has none. */
  #resample(codeOf, { first_hz: firstHz, step_hz: stepHz, values }) {
    const binAt = (cell) => {
      const hz = this.topHz * (cell / this.cells) ** (this.fine ? 1 : 2);
      return Math.max((hz - firstHz) / stepHz, 0);
    };
    for (let cell = 0; cell < this.cells; cell++) {
      const middle = binAt(cell + 0.5);
      const below = Math.floor(middle);
      let code = codeOf(below) + (middle - below) * (codeOf(below + 1) - codeOf(below));
      for (let bin = Math.ceil(binAt(cell)); bin < binAt(cell + 1); bin++) {
        code = Math.max(code, codeOf(bin));
      }
      this.latest[cell] = values.floor_db + code / 2;
    }
  }

  /** Writes `latest` over the lines that it covers, or keeps the louder where it shares one. */
  #write(t, lengthS) {
    const last = this.#lineAt(t);
    const covered = Math.ceil((lengthS / this.spanS) * this.lines);
    const newest = this.#newest ?? last - covered;
    for (
      let line = Math.max(Math.min(newest + 1, last), last - this.lines + 1);
      line <= last;
      line++
    ) {
      const row = this.#row(line);
      if (line > newest) row.fill(EMPTY);
      if (line < last - covered) continue;
      for (let cell = 0; cell < this.cells; cell++) {
        row[cell] = Math.max(row[cell], this.latest[cell] * STEPS_A_DB);
      }
    }
    this.#newest = Math.max(newest, last);
  }

  #lineAt(t) {
    return Math.floor((t / this.spanS) * this.lines);
  }

  #row(line) {
    const start = (((line % this.lines) + this.lines) % this.lines) * this.cells;
    return this.#values.subarray(start, start + this.cells);
  }

  /** The levels at the two ends of the colours. They follow the background and the peaks slowly. */
  #rescale() {
    const sample = [];
    for (let i = 0; i < this.#values.length; i += 61) {
      if (this.#values[i] !== EMPTY) sample.push(this.#values[i] / STEPS_A_DB);
    }
    const sorted = Float32Array.from(sample).sort();
    const at = (share) => sorted[Math.floor(share * (sorted.length - 1))] ?? 0;
    const low = at(this.fine ? 0.15 : 0.08);
    const high = this.fine ? low + 13 : Math.max(at(0.999), low + 40);
    const wanted = [Math.max(low, high - 80), high];
    this.#scale = wanted.map((db, i) => db + 0.85 * ((this.#scale?.[i] ?? db) - db));
  }

  /** A canvas with frequency across and the newest line on top; that line's time; the scale. */
  paint() {
    if (this.#painted) return this.#painted;
    this.#rescale();
    this.#picture ??= {
      canvas: new OffscreenCanvas(this.cells, this.lines),
      image: new ImageData(this.cells, this.lines),
    };
    const { canvas, image } = this.#picture;
    const pixels = new Uint32Array(image.data.buffer);
    const [lowDb, highDb] = this.#scale;
    const [low, gain] = [lowDb * STEPS_A_DB, 255 / ((highDb - lowDb) * STEPS_A_DB)];
    for (let age = 0, pixel = 0; age < this.lines; age++) {
      const row = this.#row(this.#newest - age);
      for (let cell = 0; cell < row.length; cell++) {
        pixels[pixel++] = COLOURS[Math.max(0, Math.min(255, (row[cell] - low) * gain)) | 0];
      }
    }
    canvas.getContext("2d").putImageData(image, 0, 0);
    const t = ((this.#newest + 1) / this.lines) * this.spanS;
    this.#painted = { canvas, t, lowDb, highDb };
    return this.#painted;
  }
}
