// A correction while it is being made. Only what the user has set is saved.

import { levelsOf } from "./levels.js";

const DISCS = ["t12_l1", "l5_s1"];

export class Draft {
  /** `onChange` is called after every change. */
  constructor(label, anatomy, earlier, onChange) {
    Object.assign(this, { label, onChange, spine: Object.keys(anatomy.vertebrae) });
    this.set = new Map(Object.entries(earlier.landmarks));
    this.runsOff = new Set(earlier.runs_off);
    this.saidSwapped = earlier.swapped ?? null;
    this.turned = false;
    this.shift = 0; // How many places further down each vertebra is now named.
    this.estimates = label.landmarks; // Replaced by those that the service computes for the draft.
    this.initialJson = JSON.stringify(this);
  }

  /** The landmark's level, if it has one. */
  zOf(name) {
    return this.runsOff.has(name) ? undefined : (this.set.get(name) ?? this.estimates[name]);
  }

  move(name, z) {
    this.runsOff.delete(name);
    this.set.set(name, levelsOf(this.label).inScan(Math.round(z * 10) / 10));
    this.onChange();
  }

  runOff(name) {
    this.set.delete(name);
    this.runsOff.add(name);
    this.onChange();
  }

  clear(name) {
    this.set.delete(name);
    this.runsOff.delete(name);
    if (this.spine.includes(name)) this.shift = 0;
    this.onChange();
  }

  turn(turned) {
    this.turned = turned;
    this.onChange();
  }

  /** What the vertebra that the label names so is called now. */
  renamed(name) {
    return this.spine[this.spine.indexOf(name) + this.shift];
  }

  /** Names each vertebra so many places further down. One that is set on its centre says so for them all. */
  renumber(places) {
    const seen = Object.keys(this.label.vertebrae);
    const middle = seen[Math.floor(seen.length / 2)];
    if (!this.spine[this.spine.indexOf(middle) + this.shift + places]) return;
    this.shift += places;
    for (const name of [...this.spine, ...(places ? DISCS : [])]) this.set.delete(name);
    this.move(this.renamed(middle), this.label.vertebrae[middle][2]);
  }

  get isChanged() {
    return JSON.stringify(this) !== this.initialJson;
  }

  get isEmpty() {
    return this.set.size + this.runsOff.size === 0;
  }

  toJSON() {
    const swapped = this.turned ? levelsOf(this.label).headwards > 0 : this.saidSwapped;
    return { landmarks: Object.fromEntries(this.set), runs_off: [...this.runsOff], swapped };
  }
}
