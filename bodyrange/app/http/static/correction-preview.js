// @ts-check
// What saving a correction would change in the label, as the service computes it.

import { call, seriesPath } from "./api.js";
import { el, fill } from "./dom.js";
import { capital, mm, number, title } from "./words.js";

const DEBOUNCE_MS = 250;
const MIN_LISTED_SHIFT_MM = 2;

/** @param {{bottom: number, top: number}} range */
function formatRange({ bottom, top }) {
  return `z ${number(bottom)} to ${mm(top)}`;
}

/**
 * Returns how the part changes, or null if it stays as it is.
 * @param {any} before The entry in the label's `parts`, if it has one.
 * @param {any} after
 */
function describePartChange(before, after) {
  if (!after) return "no longer in view";
  if (!before) return `now in view (${after.coverage}), ${formatRange(after.z_mm)}`;
  const shifts = ["bottom", "top"].map((end) => Math.abs(after.z_mm[end] - before.z_mm[end]));
  const changes = [
    before.coverage !== after.coverage && `${before.coverage} → ${after.coverage}`,
    Math.max(...shifts) >= MIN_LISTED_SHIFT_MM && `${formatRange(before.z_mm)} → ${formatRange(after.z_mm)}`,
  ];
  return changes.filter(Boolean).join(", ") || null;
}

/** @param {any} label */
function formatSpine({ vertebrae }) {
  const names = Object.keys(vertebrae);
  return [...new Set([names[0], names.at(-1)])].join(" to ") || "none";
}

/**
 * Lists the differences between two labels that affect tags, searches and downloads.
 * @param {any} before
 * @param {any} after
 */
function listChanges(before, after) {
  const changes = [];
  if (title(before) !== title(after)) changes.push(`Body part: ${title(before)} → ${title(after)}`);
  if (formatSpine(before) !== formatSpine(after))
    changes.push(`Vertebrae: ${formatSpine(before)} → ${formatSpine(after)}`);
  for (const name of Object.keys({ ...before.parts, ...after.parts })) {
    const change = describePartChange(before.parts[name], after.parts[name]);
    if (change) changes.push(`${capital(name.replace("_", ", "))}: ${change}`);
  }
  return changes;
}

/**
 * Returns the list of changes, and a function that updates it for a correction, or clears it for null.
 * @param {any} label The stored label.
 * @param {(label: any) => void} onResult Receives the label that the correction would produce.
 */
export function createPreview(label, onResult) {
  const element = el("section.changes", { "aria-label": "What saving will change", "aria-live": "polite" });
  let requestCount = 0;
  let timer = 0;

  /**
   * @param {object} body
   * @param {number} requestIndex
   */
  async function loadTrial(body, requestIndex) {
    const path = seriesPath(label.series_uid, "/correction/trial");
    const trial = await call(path, { method: "POST", body, quiet: true }).catch((error) => ({ error }));
    if (requestIndex !== requestCount) return;
    const items = trial.label && listChanges(label, trial.label).map((text) => el("li", {}, text));
    let content = el("p.bad", {}, trial.error?.message);
    if (items) content = items.length ? el("ul", {}, items) : el("p.dim", {}, "No part or vertebra changes.");
    fill(element, el("h3", {}, "What saving will change"), content).ariaBusy = null;
    if (trial.label) onResult(trial.label);
  }

  /** @param {object | null} correction */
  function update(correction) {
    clearTimeout(timer);
    requestCount++;
    element.ariaBusy = correction && "true";
    if (correction) timer = setTimeout(loadTrial, DEBOUNCE_MS, correction, requestCount);
    else fill(element);
  }
  return { element, update };
}
