// The panel in which a label is corrected.

import { call, seriesPath } from "./api.js";
import { createPreview } from "./correction-preview.js";
import { button, el, fill } from "./dom.js";
import { Draft } from "./draft.js";
import { handles } from "./handles.js";
import { levelsOf } from "./levels.js";
import { plain } from "./messages.js";
import { attempt, confirmDiscard, confirmed, notice, noticeBoard, post } from "./notices.js";
import { LEVELS, landmarkName, mm } from "./words.js";

const HOW =
  "Drag a landmark to its true level. An organ's end moves that organ alone; other landmarks move their neighbours too.";
const KEYS = "Keyboard: ↑ and ↓ move 1 mm, Page Up and Page Down 10 mm, Enter confirms, Delete clears.";
const TEACHES = "This series is a prototype, so the bank in use learns the change at once.";

/** `earlier` is the stored correction. `onDone` gets the label to show afterwards. */
export function editor(label, anatomy, earlier, views, onDone) {
  const names = Object.keys(anatomy.landmarks).reverse();
  const draft = new Draft(label, anatomy, earlier, changed);
  const preview = createPreview(label, (trial) => {
    draft.estimates = trial.landmarks;
    redraw();
  });
  const lines = handles(draft, names, views, select);
  const landmark = landmarkControls(draft, anatomy, names, select, (name) => lines.gripOf(name));
  const spine = Object.keys(label.vertebrae).length > 0 && spineControls(draft, views);
  const list = el("ul.set-landmarks", { "aria-label": "What you have set" });
  const board = noticeBoard();
  const save = button("Save correction", attempt(board, "The correction was not saved.", store), ".primary");
  let selected = names.find((name) => draft.zOf(name) !== undefined) ?? "carina";

  function select(name) {
    selected = name;
    redraw();
  }

  function changed() {
    const hasTrial = draft.isChanged && !draft.isEmpty;
    if (!hasTrial) draft.estimates = label.landmarks;
    element.toggleAttribute("data-unsaved", draft.isChanged);
    preview.update(hasTrial ? draft.toJSON() : null);
    redraw();
  }

  async function cancel() {
    if (!draft.isChanged || (await confirmDiscard())) onDone(label);
  }

  function redraw() {
    const focused =
      element.contains(document.activeElement) || views.picture.contains(document.activeElement);
    const item = (name, text) => {
      const clear = button("Clear", () => draft.clear(name), ".quiet");
      clear.ariaLabel = `Clear ${landmarkName(name)}`;
      return el("li", {}, `${landmarkName(name)} ${text}`, clear);
    };
    const levels = [...draft.set].map(([name, z]) => item(name, `at z ${mm(z)}`));
    fill(
      list,
      levels,
      [...draft.runsOff].map((name) => item(name, "runs off the scan")),
    );
    lines.redraw(selected);
    landmark.redraw(selected);
    if (spine) spine.redraw();
    save.disabled = draft.isEmpty;
    // The control that had the focus may have gone with this change.
    const active = document.activeElement;
    if (focused && (active === document.body || active.hidden || active.disabled)) landmark.focus();
  }

  async function store() {
    const path = seriesPath(label.series_uid, "/correction");
    const { questions } = await call(`${path}/trial`, { method: "POST", body: draft });
    const asked = [...questions.map(plain), ...(earlier.prototype?.in_use ? [TEACHES] : [])];
    if (asked.length && !(await confirmed("Is this right?", "Save it as it is", asked))) return;
    try {
      onDone(await call(path, { method: "PUT", body: draft, version: earlier.version }));
    } catch (error) {
      if (error.code !== "conflict") throw error;
      const theirs = async () => onDone(await call(seriesPath(label.series_uid)));
      const why =
        "Someone else has corrected this series since you began. Look at their correction, and then add yours.";
      const look = button("Show their correction", attempt(board, "It cannot be shown.", theirs));
      post(board, notice("error", "The correction was not saved.", why), look);
    }
  }

  const turned = el("input", { type: "checkbox", onchange: () => draft.turn(turned.checked) });
  const element = el(
    "section.side.editor",
    {},
    el("div", {}, el("h3", {}, "Correct landmarks"), el("p", {}, HOW), el("p.dim.keys", {}, KEYS)),
    landmark.element,
    spine?.element,
    el("label.check", {}, turned, "The head is at the bottom of this picture"),
    list,
    preview.element,
    el("div.row", {}, save, button("Cancel", cancel)),
    board,
  );
  redraw();

  function focus() {
    const grip = lines.gripOf(selected);
    (grip.hidden ? landmark : grip).focus({ preventScroll: true });
  }
  return { element, focus };
}

/** The selected landmark: where it lies, and all that a handle does, as buttons. */
function landmarkControls(draft, anatomy, names, onSelect, gripOf) {
  const levels = levelsOf(draft.label);
  const ends = Object.values(anatomy.organs).flatMap(({ bottom, top }) => [bottom, top]);
  const options = names.map((name) => el("option", { value: name }, landmarkName(name)));
  const choice = el("select", { onchange: () => onSelect(choice.value) }, options);
  const where = el("p.where", { "aria-live": "polite" });
  const step = (mm) => () => draft.move(choice.value, draft.zOf(choice.value) + mm * levels.headwards);
  const placed = [button("Up", step(2)), button("Down", step(-2)), button("It is right", step(0))];
  const runsOff = button("It runs off the scan", () => draft.runOff(choice.value));
  const add = button("Add it to the picture", () => {
    draft.move(choice.value, levels.zAt(0.5));
    gripOf(choice.value).focus();
  });
  return {
    element: el(
      "div.controls",
      {},
      el("label", {}, "Landmark", choice),
      where,
      el("div.row", {}, placed, add, runsOff),
    ),
    focus: () => choice.focus({ preventScroll: true }),
    redraw(name) {
      if (where.dataset.name !== name)
        fill(where, el("strong", {}, `${landmarkName(name)}: `), LEVELS[name]).dataset.name = name;
      choice.value = name;
      add.hidden = !gripOf(name).hidden;
      for (const each of placed) each.hidden = !add.hidden;
      runsOff.hidden = !ends.includes(name) || draft.runsOff.has(name);
    },
  };
}

function spineControls(draft, views) {
  const seen = Object.keys(draft.label.vertebrae);
  const state = el("p", { "aria-live": "polite" });
  const buttons = [
    button("One higher", () => draft.renumber(-1)),
    button("One lower", () => draft.renumber(1)),
    button("They are right", () => draft.renumber(0)),
  ];
  return {
    element: el(
      "div.controls",
      { role: "group", "aria-label": "Names of the vertebrae" },
      state,
      el("div.row", {}, buttons),
    ),
    redraw() {
      const example = seen[Math.floor(seen.length / 2)];
      const text = draft.shift
        ? `What was ${example} is now ${draft.renamed(example)}, and so on.`
        : "Are the vertebrae numbered one off? “One higher” makes L3 into L2.";
      if (state.textContent !== text) fill(state, text);
      const doubt = draft.label.numbering === "unsure" && !draft.spine.some((name) => draft.set.has(name));
      for (const name of views.frame.querySelectorAll(".vertebra span"))
        fill(name, draft.renamed(name.parentElement.dataset.part), doubt && "?");
    },
  };
}
