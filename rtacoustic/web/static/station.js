// What the page remembers. Every list here has a limit, so that it can stay open for ever.

import { RecentEvents } from "./events.js";
import { Raster } from "./raster.js";
import { Series } from "./series.js";

export const SPANS_S = [30, 120, 600];

const MOST_POINTS = 10000; // ten minutes of two sources
const MOST_SOURCES = 8;
const MOST_TRAIL = 320;
const SHAFT_HOLD_S = 14; // the DEMON window: until then, the last estimate's audio is still in it

/** One daemon. Times named `t` are seconds of audio, continued across its restarts. */
class Node {
  up = false;
  status = null;
  verdict = null;
  level = null;
  sonar = null;
  range = null;
  hasBearings = false;
  hasFixes = false;
  isFusion = false;
  t = 0;
  bearings = []; // those of the last window
  tracks = new Map();
  spectra = new Map(); // of this stream, by kind
  #rasters = new Map(); // of any stream, so that a restart keeps the history
  #lastShaft = null;
  sightings = new Series(MOST_POINTS, ["azimuth_deg", "strength"]);
  paths = new Series(MOST_POINTS, ["azimuth_deg", "id"]);
  verdicts = new Series(MOST_POINTS, ["lengthS"]);
  ranges = new Series(MOST_POINTS, ["range_m", "low_m", "high_m"]);
  fixes = [];
  #stream = null;
  #zero = 0;
  #heardS = 0;

  constructor(endpoint) {
    this.endpoint = this.name = endpoint;
  }

  get isHearing() {
    return this.up && (this.status?.state ?? "running") === "running";
  }

  get hasPlaces() {
    return this.hasFixes || Boolean(this.status?.region_m);
  }

  get hasCompass() {
    return this.status?.heading_deg != null;
  }

  get hasPose() {
    return this.hasCompass && this.status.origin_m != null;
  }

  /** The angle that the page shows: by the compass where there is a heading. */
  angleOf({ azimuth_deg: azimuth }) {
    if (azimuth == null || !this.hasCompass) return azimuth;
    return (((this.status.heading_deg - azimuth) % 360) + 360) % 360;
  }

  /** Whether a message is still the news: its window has not long been over. */
  isFresh(message) {
    return this.t - message.t < 1 + 2 * (message.end_s - message.start_s);
  }

  /** From 1 down to 0 as a source stays silent. It does not blink in the pauses of speech. */
  presenceOf({ t, heardT = t }) {
    return Math.min(Math.max(1.5 - (t - heardT), 0), 1);
  }

  /** What is heard now: the tracks, or bearings that no track follows yet. */
  get sources() {
    const tracks = [...this.tracks.values()];
    return tracks.length ? tracks : this.bearings.filter((bearing) => this.isFresh(bearing));
  }

  take(message, heardS) {
    if (message.stream !== this.#stream) this.#begin(message, heardS);
    this.name = message.node || this.endpoint;
    this.#heardS = message.heardS = heardS;
    message.t = this.#zero + message.end_s;
    this.t = Math.max(this.t, message.t);
    this.#takeContent(message);
    for (const [id, track] of this.tracks) {
      if (track.ended || !this.isFresh(track)) this.tracks.delete(id);
    }
  }

  #begin(message, heardS) {
    this.#zero = (this.#stream === null ? 0 : this.t + heardS - this.#heardS) - message.end_s;
    this.#stream = message.stream;
    this.tracks.clear();
    // The configuration may differ, so each panel waits for data from the new stream.
    this.verdict = this.level = this.sonar = this.range = this.#lastShaft = null;
    this.hasBearings = this.hasFixes = this.isFusion = false;
    this.bearings = [];
    this.fixes = [];
    this.spectra.clear();
  }

  #takeContent(message) {
    const lengthS = message.end_s - message.start_s;
    const point = { ...message, t: message.t - lengthS / 2, lengthS };
    switch (message.topic) {
      case "bearing":
        this.hasBearings = true;
        this.bearings = message.rank
          ? [...this.bearings.slice(1 - MOST_SOURCES), message]
          : [message];
        this.sightings.push(point);
        break;
      case "track":
        this.hasBearings = true;
        message.heardT = message.heard ? message.t : this.tracks.get(message.id)?.heardT;
        this.tracks.set(message.id, message);
        if (message.heard && !message.ended) {
          this.paths.push(point);
          this.#labelFix(message);
        }
        break;
      case "fix":
        this.hasFixes = true;
        this.isFusion = message.frame === "world";
        if (this.fixes.push(message) > MOST_TRAIL) this.fixes.shift();
        break;
      case "class":
        this.verdict = message;
        this.verdicts.push(point);
        break;
      case "range":
        this.range = message;
        this.ranges.push(point);
        break;
      case "spectrum":
        this.#takeSpectrum(message);
        break;
      case "sonar":
        this.#takeSonar(message);
        break;
      case "status":
      case "level":
        this[message.topic] = message;
    }
  }

  /** Keeps the shaft rate through reports in which the modulation is present but ambiguous. */
  #takeSonar(message) {
    if (message.shaft_hz) this.#lastShaft = message;
    const isHeld = message.modulation_hz && message.t - this.#lastShaft?.t < SHAFT_HOLD_S;
    const { shaft_hz, blades } = isHeld ? this.#lastShaft : message;
    this.sonar = { ...message, shaft_hz, blades };
  }

  /** Gives a track's label to the fix that it has just followed. */
  #labelFix({ t, x_m: x, y_m: y, label }) {
    const apart = (fix) => Math.hypot(fix.x_m - x, fix.y_m - y);
    const fixes = this.fixes.slice(-MOST_SOURCES).filter((fix) => x != null && fix.t === t);
    const [nearest] = fixes.sort((a, b) => apart(a) - apart(b));
    if (nearest) nearest.label = label;
  }

  #takeSpectrum(message) {
    const { kind, shape, first_hz: firstHz, step_hz: stepHz } = message;
    const topHz = firstHz + (shape[1] - 1) * stepHz;
    if (this.#rasters.get(kind)?.[0].topHz !== topHz) {
      const fine = kind !== "spectrogram";
      this.#rasters.set(
        kind,
        SPANS_S.map((spanS) => new Raster(spanS, topHz, fine)),
      );
    }
    this.spectra.set(kind, this.#rasters.get(kind));
    for (const raster of this.spectra.get(kind)) raster.add(message);
  }
}

/** All the daemons that the server follows. */
export class Station {
  connected = null; // to the server; null before the first try
  nowS = 0; // by the server's clock, like each message's `heardS`
  nodes = [];
  events = new RecentEvents();
  spanS = SPANS_S[0];
  choice = null;

  get chosen() {
    const hearing = this.nodes.find((node) => node.status?.sample_rate);
    return this.nodes[this.choice] ?? hearing ?? this.nodes[0];
  }

  get hasWorld() {
    const posed = this.nodes.filter((node) => node.hasPose);
    return posed.length > 1 || this.nodes.some((node) => node.isFusion);
  }

  forget() {
    this.nodes = [];
  }

  take({ now_s: nowS, links, events, entries }) {
    this.connected = true;
    this.nowS = nowS;
    links.forEach(({ endpoint, up }, index) => {
      this.nodes[index] ??= new Node(endpoint);
      this.nodes[index].up = up;
    });
    for (const [, , event] of events) this.events.addEvent(event);
    for (const [index, heardS, message] of entries) {
      if (message.topic === "event") this.events.addEvent(message);
      else this.nodes[index].take(message, heardS);
    }
    for (const { status } of this.nodes) {
      if (status?.state === "stopping") this.events.markInterrupted(status);
    }
  }
}
