// What can be done with a series: correct it, teach the bank with it, compare it, and delete it.

import { call, request, seriesPath } from "./api.js";
import { deleteSeries } from "./deletion.js";
import { address, button, el, fill } from "./dom.js";
import { identity } from "./identity.js";
import { isPlaced } from "./levels.js";
import { attempt, confirmed, notice, noticeBoard, post } from "./notices.js";

/** The series' correction with its `version`, and its `prototype` if it is one. */
async function correctionOf(uid, options) {
  const response = await request(seriesPath(uid, "/correction"), options);
  return { ...(await response.json()), version: response.headers.get("ETag") };
}

/** `card` can `show` a new label, `edit` one, and say that the series is `gone`. */
export function actions(label, card) {
  const uid = label.series_uid;
  const board = noticeBoard();
  const teaching = el("div.row");
  const standing = el("p.dim");

  const correct = attempt(board, "The label cannot be corrected.", async () => {
    const correction = await correctionOf(uid); // First, so that a save in between counts as a conflict.
    card.edit(await call(seriesPath(uid)), correction);
  });

  const undo = (seen) =>
    attempt(board, "The correction was not undone.", async () => {
      const { prototype } = await correctionOf(uid);
      const leaves = prototype?.in_use
        ? " It leaves the bank in use at once, which changes later labels."
        : "";
      const loss = `This series is a prototype, and stops being one.${leaves}`;
      if (prototype && !(await confirmed("Undo the correction?", "Undo and remove the prototype", loss)))
        return;
      card.show(await call(seriesPath(uid, "/correction"), { method: "DELETE", version: seen.version }));
    });

  const teach = attempt(board, "It was not added.", async () => {
    await call(`v1/prototypes/${encodeURIComponent(uid)}`, { method: "PUT" });
    await showTeaching();
    const link = el("a", { href: "#bank" }, "Measure its effect and switch banks");
    post(board, notice("success", "Added as a prototype.", link, " to put it to use."));
    link.focus();
  });

  const remove = attempt(board, "The series was not deleted.", async () => {
    const { prototype } = await correctionOf(uid);
    const bank = prototype ? ["It is a prototype, and leaves the bank at once."] : [];
    if (await deleteSeries(uid, identity(label), bank)) card.gone("The series was deleted.");
  });

  async function showTeaching() {
    const correction = await correctionOf(uid, { quiet: true });
    const { prototype } = correction;
    const use = prototype?.in_use
      ? "The bank in use has learned it."
      : "The bank in use has not learned it yet.";
    fill(standing, prototype && [el("span.badge.corrected", {}, "Prototype"), " ", use]);
    fill(
      teaching,
      !prototype && button("Add to the bank", teach),
      button("Undo correction", undo(correction)),
    );
  }
  if (label.corrected) attempt(board, "Its correction cannot be read.", showTeaching)();

  const compare = el("a.button", { href: address("compare", { uid }) }, "Compare with a prior");
  const always = [
    label.z_mm && label.located_by !== "frame_of_reference" && button("Correct landmarks", correct),
    isPlaced(label) && label.patient_id && label.series.date && compare,
    button("Delete series", remove, ".danger"),
  ];
  return el("div.actions", {}, standing, teaching, el("div.row", {}, always), board);
}
