// Points in time, in memory that is taken once and written round and round.

export class Series {
  #columns;
  #count = 0;

  /** Each point has a time `t`, the named numbers (which may be null), and a `label`. */
  constructor(most, numbers) {
    this.most = most;
    this.#columns = ["t", ...numbers].map((name) => [name, new Float64Array(most)]);
    this.#columns.push(["label", new Array(most).fill(null)]);
  }

  push(point) {
    const place = this.#count++ % this.most;
    for (const [name, column] of this.#columns) column[place] = point[name] ?? NaN;
  }

  /** The points after a time, oldest first. */
  since(t) {
    const points = [];
    for (let i = this.#count - 1; i >= Math.max(this.#count - this.most, 0); i--) {
      const point = {};
      for (const [name, column] of this.#columns) {
        const value = column[i % this.most];
        point[name] = Number.isNaN(value) ? null : value;
      }
      if (point.t <= t) break;
      points.push(point);
    }
    return points.reverse();
  }
}
