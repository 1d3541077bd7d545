// Telling the user what has happened, and asking before what cannot be undone.

import { el, fill } from "./dom.js";

/** A box whose kind is "error", "warning" or "success". */
export const notice = (kind, title, ...text) =>
  el(`div.notice.${kind}`, { role: kind === "error" ? "alert" : null }, el("strong", {}, title), " ", text);

/** A place for notices, which screen readers announce. */
export const noticeBoard = () => el("div.notices", { "aria-live": "polite" });

/** Puts notices on a board, and scrolls to it if it is out of view. */
export function post(board, ...notices) {
  fill(board, notices).scrollIntoView({ block: "nearest" });
}

/** An event handler that runs `action` once at a time, and posts its failure on `board` under `title`. */
export function attempt(board, title, action) {
  let busy = false;
  return async (event) => {
    if (busy || event?.detail > 1) return; // A double click's second half may hit another row's button.
    const control = event?.currentTarget;
    busy = true;
    control?.setAttribute("aria-busy", "true");
    fill(board);
    try {
      await action(event);
    } catch (error) {
      post(board, notice("error", title, error.message));
    } finally {
      busy = false;
      control?.removeAttribute("aria-busy");
    }
  };
}

/** Resolves to whether the user chose `verb`. Cancel has the focus, so that a stray Enter does no harm. */
export function confirmed(question, verb, ...paragraphs) {
  const choices = el(
    "div.row",
    {},
    el("button.danger", { value: "yes" }, verb),
    el("button", { value: "", autofocus: true, formnovalidate: true }, "Cancel"),
  );
  const text = paragraphs.flat().map((each) => (typeof each === "string" ? el("p", {}, each) : each));
  const form = el("form", { method: "dialog" }, el("h2", {}, question), text, choices);
  const dialog = el("dialog", { "aria-label": question }, form);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
  });
}

export const confirmDiscard = () =>
  confirmed("Discard your changes?", "Discard them", "The correction has not been saved.");
