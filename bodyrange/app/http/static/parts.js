// The parts and vertebrae in view, to choose from.

import { el } from "./dom.js";
import { levelsOf } from "./levels.js";
import { partKind } from "./scan.js";
import { capital } from "./words.js";

export function partList(label, anatomy, onChoose) {
  const middle = ({ z_mm }) => levelsOf(label).headwards * (z_mm.bottom + z_mm.top);
  const entries = Object.entries(label.parts).toSorted(([, a], [, b]) => middle(b) - middle(a));
  const partButton = ([name, { coverage }]) =>
    el(
      `button.part.${coverage}.${partKind(name, anatomy)}`,
      { type: "button", value: name, onclick: () => onChoose(name) },
      capital(name.replace("_", ", ")),
      " ",
      el("small", {}, coverage),
    );
  const vertebrae = vertebraChoice(label, onChoose);
  const buttons = ["region", "organ"].flatMap((kind) =>
    entries.filter(([name]) => partKind(name, anatomy) === kind).map(partButton),
  );
  const heading = el("h3", {}, label.status === "located" ? "Parts in view" : "Parts, at a guess");
  return {
    element:
      buttons.length > 0 && el("section", {}, heading, el("div.parts", {}, buttons), vertebrae?.element),
    choose(name) {
      for (const each of buttons) each.ariaPressed = each.value === name;
      vertebrae?.choose(name);
    },
  };
}

/** One vertebra, its centre's slice, or a run of them. */
function vertebraChoice(label, onChoose) {
  const names = Object.keys(label.vertebrae);
  if (label.status !== "located" || !names.length) return null;
  const option = (value, text = value) => el("option", { value }, text);
  const first = el(
    "select",
    { onchange: changed },
    option("", "None"),
    names.map((name) => option(name)),
  );
  const extent = el(
    "select",
    { onchange: changed },
    option("", "All of it"),
    option(".centre", "Its centre"),
    names.map((name) => option(`..${name}`, `Through ${name}`)),
  );
  function changed() {
    onChoose(first.value ? first.value + extent.value : null);
  }
  return {
    element: el("div.vertebrae", {}, el("label", {}, "Vertebra", first), el("label", {}, "Slices", extent)),
    choose(name) {
      const [, vertebra = "", rest = ""] = name?.match(/^([CTLS]\d+)(.*)/) ?? [];
      first.value = vertebra;
      extent.value = rest;
      extent.disabled = !vertebra;
    },
  };
}
