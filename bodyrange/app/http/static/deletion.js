// @ts-check
// Deletion of stored images, after a confirmation that states which other copies are known.

import { call, seriesPath } from "./api.js";
import { el } from "./dom.js";
import { confirmed } from "./notices.js";
import { count } from "./words.js";

const FORCE_WORD = "DELETE";

/**
 * Returns what is known about the series' copies, as paragraphs.
 * @param {any} custody The response of `GET /v1/series/{uid}/custody`.
 */
function describeCopies({ source, stored, clashing, in_pacs, only_copy }) {
  const paragraphs = [
    stored ? `This service holds ${count(stored, "image")} of it.` : "This service holds none of its images.",
  ];
  if (clashing)
    paragraphs.push(`That includes ${count(clashing, "image")} of another patient under the same UID.`);
  if (only_copy)
    paragraphs.push(`The PACS is not known to have ${only_copy} of them. This may be the only copy.`);
  else if (source === "upload")
    paragraphs.push("It was uploaded. No copy in a PACS is known: keep your own files.");
  else if (in_pacs)
    paragraphs.push(`The PACS is known to have ${count(in_pacs, "image")} of it, and keeps them.`);
  else if (stored) paragraphs.push("It was not forwarded to a PACS. This may be the only copy.");
  else paragraphs.push("Nothing is deleted from a PACS.");
  return paragraphs;
}

/**
 * Sends DELETE to `path`. If that would destroy the only copy, the user must type `FORCE_WORD` to force it.
 * Resolves to false if the user cancelled.
 * @param {string} path
 * @param {HTMLElement} identity Names the patient and the series.
 */
export async function deleteWithForcePrompt(path, identity) {
  try {
    await call(path, { method: "DELETE" });
  } catch (/** @type {any} */ error) {
    if (error.code !== "only_copy") throw error;
    const risk = "The PACS is not known to have all of these images. Those would be lost for good.";
    const input = el("input", { required: true, pattern: FORCE_WORD, autocomplete: "off" });
    const field = el("label", {}, `Type ${FORCE_WORD} to delete them anyway`, input);
    if (!(await confirmed("Delete the only copy?", "Delete anyway", identity, risk, field))) return false;
    await call(`${path}?force=true`, { method: "DELETE" });
  }
  return true;
}

/**
 * Deletes a series after confirmation. Resolves to false if the user cancelled.
 * @param {string} uid
 * @param {HTMLElement} identity Names the patient and the series.
 * @param {string[]} [consequences] Further paragraphs of the confirmation.
 */
export async function deleteSeries(uid, identity, consequences = []) {
  const copies = describeCopies(await call(seriesPath(uid, "/custody")));
  const loss = "Its images, picture, label and correction are removed from this service.";
  const isConfirmed = await confirmed("Delete this series?", "Delete", identity, loss, copies, consequences);
  return isConfirmed && deleteWithForcePrompt(seriesPath(uid), identity);
}
