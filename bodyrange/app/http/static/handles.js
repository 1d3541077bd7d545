// The landmarks' lines on the picture, and the handles that move them by pointer or by keyboard.

import { el } from "./dom.js";
import { levelsOf } from "./levels.js";
import { landmarkName, mm } from "./words.js";

const STEPS_MM = { ArrowUp: 1, ArrowDown: -1, PageUp: 10, PageDown: -10, Enter: 0, " ": 0 };
const PITCH = 26; // Pixels from one handle to the next, at the least.

/** `names` are from the head down. */
export function handles(draft, names, views, onSelect) {
  const levels = levelsOf(draft.label);
  const lines = el("div.landmarks");
  const grips = el("div.grips");
  const shown = (name) => draft.zOf(name) !== undefined && draft.zOf(name) === levels.inScan(draft.zOf(name));
  const byLevel = (a, b) => levels.share(draft.zOf(a)) - levels.share(draft.zOf(b));
  const firstOrder = names.filter(shown).toSorted(byLevel);
  const all = new Map(names.map((name) => [name, handle(name)]));

  function dragging(name) {
    return (down) => {
      const [target, z] = [down.currentTarget, draft.zOf(name)];
      const height = lines.getBoundingClientRect().height;
      target.setPointerCapture(down.pointerId);
      target.onpointermove = (event) =>
        draft.move(name, levels.zAt(levels.share(z) + (event.clientY - down.clientY) / height));
      target.onlostpointercapture = () => (target.onpointermove = null);
    };
  }

  function handle(name) {
    const side = Math.abs(firstOrder.indexOf(name)) % 2 ? "right" : "left";
    const attributes = {
      role: "slider",
      tabindex: 0,
      "aria-label": landmarkName(name),
      "aria-orientation": "vertical",
      "aria-valuemin": draft.label.z_mm.bottom,
      "aria-valuemax": draft.label.z_mm.top,
      onfocus: () => onSelect(name),
      onpointerdown: dragging(name),
      onkeydown(event) {
        if (event.key in STEPS_MM) draft.move(name, draft.zOf(name) + STEPS_MM[event.key] * levels.headwards);
        else if (event.key === "Delete") draft.clear(name);
        else return;
        event.preventDefault();
      },
    };
    const grip = el(`span.grip.${side}`, attributes, landmarkName(name));
    const leader = document.querySelector("#leader").content.firstElementChild.cloneNode(true);
    const knob = el(
      "span.knob",
      { "aria-hidden": "true", onpointerdown: dragging(name) },
      landmarkName(name),
    );
    const line = el(`div.landmark.${side}`, {}, leader, knob);
    lines.append(line);
    grips.append(grip);
    return { side, grip, line, leader: leader.firstElementChild };
  }

  /** Handles stand beside the picture, pushed apart where their landmarks lie close together. */
  function arrange() {
    const height = lines.clientHeight;
    for (const side of ["left", "right"]) {
      const column = names.filter((name) => shown(name) && all.get(name).side === side).toSorted(byLevel);
      const wanted = column.map((name) => height * levels.share(draft.zOf(name)));
      spreadOut(wanted, height).forEach((top, index) => {
        const { grip, leader } = all.get(column[index]);
        grip.style.top = `${top}px`;
        leader.setAttribute(side === "left" ? "y1" : "y2", top - wanted[index]);
      });
    }
  }

  function redraw(selected) {
    for (const [name, { grip, line }] of all) {
      grip.hidden = line.hidden = !shown(name);
      if (line.hidden) continue;
      levels.place(line, draft.zOf(name));
      for (const each of [grip, line]) {
        each.classList.toggle("set", draft.set.has(name));
        each.classList.toggle("selected", name === selected);
      }
      grip.ariaValueNow = draft.zOf(name);
      grip.ariaValueText = `z ${mm(draft.zOf(name))}, ${draft.set.has(name) ? "set" : "estimated"}`;
    }
    views.picture.style.setProperty("--column", `${PITCH * Math.ceil(names.filter(shown).length / 2)}px`);
    arrange();
  }

  views.frame.append(lines);
  views.picture.append(grips);
  new ResizeObserver(arrange).observe(lines);
  return { redraw, gripOf: (name) => all.get(name)?.grip };
}

/** Rising positions, moved no more than it takes to lie `PITCH` apart: as much up as down. */
function spreadOut(wanted, height) {
  const down = [];
  for (const top of wanted) down.push(Math.max(top, (down.at(-1) ?? -Infinity) + PITCH));
  const up = [];
  const end = Math.max(height, PITCH * (wanted.length - 1));
  for (const top of wanted.toReversed()) up.unshift(Math.min(top, (up[0] ?? Infinity) - PITCH));
  return wanted.map((_, index) => {
    const lowest = end - PITCH * (wanted.length - 1 - index);
    return Math.max(PITCH * index, Math.min(lowest, (down[index] + up[index]) / 2));
  });
}
