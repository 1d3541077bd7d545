// A series beside an earlier one of the same patient, with one line at the same level of the body on both.

import { call, seriesPath } from "./api.js";
import { address, el, fill } from "./dom.js";
import { identity, identityText } from "./identity.js";
import { interpolate, levelsOf } from "./levels.js";
import { plain } from "./messages.js";
import { notice } from "./notices.js";
import { picture } from "./picture.js";
import { badges, mm, number, title } from "./words.js";

const STEPS_MM = { ArrowUp: 2, ArrowDown: -2, PageUp: 20, PageDown: -20 };

export async function comparePage(anatomy, query) {
  const uid = query.get("uid");
  const [label, priors] = await Promise.all([call(seriesPath(uid)), call(seriesPath(uid, "/priors"))]);
  const to = query.get("to") ?? priors.series[0]?.series_uid;
  return el(
    "div.stack",
    {},
    el("a.back", { href: address("series", { uid }) }, "← Back to the series"),
    el("h1", {}, "Compare with a prior"),
    (priors.warnings ?? []).map((warning) => notice("warning", "Note:", plain(warning))),
    priors.series.length > 1 && priorChoice(uid, priors.series, to),
    await comparison(label, priors, to),
  );
}

async function comparison(label, priors, to) {
  if (priors.series.some((prior) => prior.series_uid === to))
    return pair(label, to).catch((error) => notice("error", "They cannot be aligned.", error.message));
  const notPrior = "It is not an earlier series of this patient that shows the same part of the body.";
  let result = el("p.empty", {}, "No earlier series of this patient shows the same part of the body.");
  if (priors.has_pacs_error)
    result = notice("error", "The PACS did not answer.", "Earlier series may exist there. Try again later.");
  else if (to) result = notice("error", "That series is no prior of this one.", notPrior);
  else if (priors.warnings.length) result = el("p.empty", {}, "No prior can be shown.");
  return [identity(label), result];
}

function priorChoice(uid, priors, to) {
  const option = (prior) =>
    el(
      "option",
      { value: prior.series_uid, selected: prior.series_uid === to },
      `${identityText(prior)} · ${title(prior)} · covers ${number(100 * prior.overlap)} %`,
    );
  const onchange = (event) => (location.hash = address("compare", { uid, to: event.target.value }));
  return el("label", {}, "Prior", el("select", { onchange, id: "prior" }, priors.map(option)));
}

async function pair(label, to) {
  const [prior, { mapping, error_mm }] = await Promise.all([
    call(seriesPath(to)),
    call(seriesPath(label.series_uid, `/alignment?${new URLSearchParams({ to })}`)),
  ]);
  const knots = [mapping, mapping.map(([ours, theirs]) => [theirs, ours])];
  const sides = [
    comparedView(label, "This series", (z) => moveLine(0, z)),
    comparedView(prior, "The prior", (z) => moveLine(1, z)),
  ];

  function moveLine(from, z) {
    const levels = knots[from].map(([own]) => own);
    const shared = Math.min(...levels) <= z && z <= Math.max(...levels);
    sides[from].put(z);
    sides[1 - from].put(shared ? interpolate(knots[from], z) : null);
  }

  // Both at one scale: each takes a share of the row by its width in the patient.
  for (const { element, loaded } of sides)
    loaded.then((found) => (element.style.flexGrow = found?.width_mm ?? 1));
  moveLine(0, (mapping[0][0] + mapping.at(-1)[0]) / 2);
  const how = `Drag the line in either picture, or use ↑ and ↓. The levels match to within about ${mm(error_mm)}.`;
  return [
    el("p.dim", {}, how),
    el(
      "div.pair",
      {},
      sides.map(({ element }) => element),
    ),
  ];
}

function comparedView(label, name, onMove) {
  const levels = levelsOf(label);
  const { frame, loaded } = picture(label);
  const where = el("p.dim");
  let level = levels.zAt(0.5);
  const line = el("div.level", {
    role: "slider",
    tabindex: 0,
    "aria-label": `Level in ${name.toLowerCase()}`,
    "aria-orientation": "vertical",
    "aria-valuemin": label.z_mm.bottom,
    "aria-valuemax": label.z_mm.top,
    onkeydown(event) {
      if (!(event.key in STEPS_MM)) return;
      event.preventDefault();
      onMove(levels.inScan(level + STEPS_MM[event.key] * levels.headwards));
    },
  });
  function follow(event) {
    const { top, height } = frame.getBoundingClientRect();
    onMove(levels.zAt((event.clientY - top) / height));
  }
  frame.append(line);
  frame.onpointerdown = (down) => {
    down.preventDefault(); // A text selection would turn the next drag into drag-and-drop.
    line.focus({ preventScroll: true });
    frame.setPointerCapture(down.pointerId);
    frame.onpointermove = follow;
    frame.onlostpointercapture = () => (frame.onpointermove = null);
    follow(down);
  };

  const link = el("a", { href: address("series", { uid: label.series_uid }) }, `${name}: ${title(label)}`);
  const header = el("header", {}, el("h2", {}, link), badges(label));
  return {
    element: el(
      "article.card",
      { "aria-label": name },
      header,
      el("div.film", {}, frame),
      where,
      identity(label),
    ),
    loaded,
    /** Null is a level that this series does not show. */
    put(z) {
      line.classList.toggle("beyond", z === null);
      fill(where, z === null ? "This series does not reach that level." : `The line is at z ${mm(z)}.`);
      if (z === null) return;
      levels.place(line, (level = z)).ariaValueNow = z.toFixed(1);
    },
  };
}
