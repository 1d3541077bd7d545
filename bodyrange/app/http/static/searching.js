// The archive's search form. Every filter of the address is shown, also one that the form has no field for.

import { button, el } from "./dom.js";
import { PHASES, capital, partTitle } from "./words.js";

const FIELDS = ["q", "patient_id", "part", "coverage", "contrast", "status", "agrees"];
export const PAGING = ["before", "after"];
const BOX = "Patient ID, accession, date, description, file name or UID";

/** The filters that the form now shows. */
function filtersOf(form) {
  const given = [...new FormData(form)].map(([name, value]) => [name, value.trim()]);
  return new URLSearchParams(given.filter(([, value]) => value));
}

export function searchForm(anatomy, query, ...buttons) {
  function choice(text, name, values, caption = capital) {
    const asked = query.get(name);
    const option = (value) => el("option", { value, selected: value === asked }, caption(value));
    const all = asked && !values.includes(asked) ? [asked, ...values] : values;
    return el("label", {}, text, el("select", { name }, el("option", { value: "" }, "Any"), all.map(option)));
  }

  function other([name, value]) {
    const chip = el("span.chip", {}, el("input", { type: "hidden", name, value }));
    const remove = button("×", without, ".quiet");
    function without() {
      chip.remove();
      form.requestSubmit();
    }
    remove.ariaLabel = `Remove the filter ${name.replaceAll("_", " ")}`;
    chip.append(`${capital(name.replaceAll("_", " "))}: ${value}`, remove);
    return chip;
  }

  function onsubmit(event) {
    event.preventDefault();
    const hash = `#archive?${filtersOf(form)}`;
    if (location.hash === hash) dispatchEvent(new HashChangeEvent("hashchange"));
    else location.hash = hash;
  }

  const parts = [
    ...Object.keys({ ...anatomy.organs, ...anatomy.sides, ...anatomy.regions }),
    "wrists",
    ...Object.keys(anatomy.vertebrae),
  ];
  const box = { type: "search", name: "q", value: query.get("q"), maxlength: 256, id: "search-box" };
  const disagrees = {
    type: "checkbox",
    name: "agrees",
    value: "false",
    checked: query.get("agrees") === "false",
  };
  const shown = ([name, value]) =>
    FIELDS.includes(name) && value === query.get(name) && (name !== "agrees" || value === "false");
  const others = [...query].filter((filter) => filter[1] && !shown(filter) && !PAGING.includes(filter[0]));
  const form = el(
    "form.row.search",
    { role: "search", onsubmit },
    el("label.wide", {}, BOX, el("input", box)),
    el(
      "label",
      {},
      "Exact patient ID",
      el("input", { name: "patient_id", value: query.get("patient_id"), size: 12, id: "patient-box" }),
    ),
    choice("Part", "part", parts, partTitle),
    choice("Coverage", "coverage", ["complete", "partial"]),
    choice(
      "Contrast",
      "contrast",
      [...Object.keys(PHASES), "enhanced"],
      (value) => PHASES[value] ?? "Any phase",
    ),
    choice("Status", "status", ["located", "uncertain", "unsupported"]),
    el("label.check", {}, el("input", disagrees), "Tag disagrees"),
    el("button.primary", { id: "search-button" }, "Search"),
    buttons,
    others.length > 0 && el("div.row.chips", {}, others.map(other)),
  );
  return form;
}
