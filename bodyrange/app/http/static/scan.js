// The two views of a series between the body-coordinate ruler and the bars of its parts.

import { el, fill } from "./dom.js";
import { levelsOf } from "./levels.js";
import { picture } from "./picture.js";
import { capital, number, partTitle } from "./words.js";

/** Names in columns, so that no two in a column overlap. */
function lanesOf(parts, names) {
  const lanes = [];
  for (const name of names.toSorted((a, b) => parts[a].z_mm.bottom - parts[b].z_mm.bottom)) {
    const lane = lanes.find((lane) => parts[lane.at(-1)].z_mm.top < parts[name].z_mm.bottom);
    if (lane) lane.push(name);
    else lanes.push([name]);
  }
  return lanes;
}

export const partKind = (name, anatomy) => (name in anatomy.regions ? "region" : "organ");

export function scan(label, anatomy, onChoose) {
  const levels = levelsOf(label);
  const over = (element, range) => levels.place(element, range.bottom, range.top);
  const band = el("div.band", { hidden: true });
  const wrists = (label.wrists ?? []).map(({ position_mm }) =>
    levels.place(el("div.wrist", {}, el("span", {}, "wrist")), position_mm[2]),
  );
  const ends = levels.headwards > 0 ? ["R · coronal", "sagittal · P"] : ["coronal", "sagittal"];
  const caption = el("div.caption", {}, el("span", {}, ends[0]), el("span", {}, ends[1]));
  const { frame, loaded } = picture(label);
  frame.append(el("div.shade", {}, band), ...wrists, caption);

  const tick = ([coordinate, z]) => levels.place(el("span", {}, number(coordinate, 1)), z);
  function bar(name) {
    const { coverage, z_mm } = label.parts[name];
    const attributes = {
      title: `${capital(name)}, ${coverage}`,
      "data-part": name,
      onclick: () => onChoose(name),
    };
    return over(el(`div.bar.${coverage}.${partKind(name, anatomy)}`, attributes, el("span", {}, name)), z_mm);
  }
  const unsided = Object.keys(label.parts).filter((name) => !(name in anatomy.sides));
  const lanes = ["region", "organ"]
    .map((kind) => unsided.filter((name) => partKind(name, anatomy) === kind))
    .flatMap((names) => lanesOf(label.parts, names))
    .map((names) => el("div.lane", {}, names.map(bar)));

  // The list of parts gives the same to keyboards and screen readers as the bars do to the eye.
  const hidden = { "aria-hidden": "true" };
  const middle = el("div.picture", {}, frame);
  const ruler = el("div.ruler", hidden, levels.ticks().map(tick));
  const element = el("div.scan", {}, ruler, middle, el("div.lanes", hidden, lanes));

  async function choose(name, range) {
    band.hidden = !range;
    if (range) fill(over(band, range), el("span", {}, partTitle(name)));
    await loaded;
    element.classList.toggle("choosing", name !== null);
    for (const each of element.querySelectorAll("[data-part]"))
      each.classList.toggle("lit", each.dataset.part === name?.replace(".centre", ""));
  }
  return { element, picture: middle, frame, choose };
}
