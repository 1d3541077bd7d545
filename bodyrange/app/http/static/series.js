// One series: who it is, its label on its picture, its parts to download, and what can be done with it.

import { actions } from "./actions.js";
import { call, seriesPath } from "./api.js";
import { backToArchive } from "./archive.js";
import { definitions, el, fill } from "./dom.js";
import { downloading } from "./downloading.js";
import { editor } from "./editor.js";
import { identity } from "./identity.js";
import { isPlaced } from "./levels.js";
import { plain } from "./messages.js";
import { attempt, notice, noticeBoard, post } from "./notices.js";
import { outline } from "./outline.js";
import { partList } from "./parts.js";
import { scan } from "./scan.js";
import { buildExplanation } from "./status-routes.js";
import { EXPLANATIONS, PHASES, badges, coordinates, mm, moment, number, tagVerdict, title } from "./words.js";

export async function seriesPage(anatomy, query) {
  const label = await call(seriesPath(query.get("uid")));
  const caption = [title(label), label.series.description ?? label.series.file_name, label.series.date];
  return el(
    "div.stack",
    { "data-title": caption.filter(Boolean).join(" · ") },
    backToArchive(),
    seriesCard(label, anatomy, query.get("part")),
  );
}

/** A card that follows the archive: it is drawn anew when its label changes, and on a "refresh" event. */
export function seriesCard(firstLabel, anatomy, firstPart = null) {
  const card = el("article.card", { tabindex: -1, onrefresh: refresh });
  let label, chosen;

  function show(newLabel, part = null, ...notices) {
    label = newLabel;
    const board = noticeBoard();
    const controls = actions(label, { show: showAndFocus, edit, gone });
    const body = label.z_mm ? reading(controls, part) : controls;
    card.classList.remove("correcting");
    card.ariaLabel = title(label);
    fill(card, heading(label), expiryNote(label), board, body, routesDetails(label));
    if (notices.length) post(board, notices);
  }

  function showAndFocus(newLabel, ...notices) {
    show(newLabel, null, ...notices);
    card.focus({ preventScroll: true });
  }

  function isCurrent(latest) {
    if (!card.isConnected || same(latest, label)) return true;
    if (card.classList.contains("correcting")) return false;
    const why = "It was corrected, or labelled again. Check it before you download.";
    const hasSameAnatomy = same(anatomyOf(latest), anatomyOf(label)); // Such as when its identity has expired.
    show(latest, chosen, ...(hasSameAnatomy ? [] : [notice("warning", "This label has changed.", why)]));
    return false;
  }

  function reading(controls, part) {
    const views = scan(label, anatomy, toggle);
    const body = isPlaced(label) && outline(label);
    const parts = partList(label, anatomy, toggle);
    const download = downloading(label, mark, isCurrent);
    function mark(range) {
      views.choose(chosen, range);
      if (body) body.choose(chosen, range);
    }
    function toggle(name) {
      chosen = name === chosen ? null : name;
      parts.choose(chosen);
      mark(label.parts[chosen]?.z_mm);
      download.choose(chosen);
    }
    chosen = null;
    toggle(part && (part in label.parts || !/^[a-z]/.test(part)) ? part : null);
    const side = el("div.side", {}, parts.element, download.element, controls);
    return el("div.reading", {}, el("div.film", {}, body?.element, views.element), side, facts(label));
  }

  function edit(current, correction) {
    label = current;
    const views = scan(label, anatomy, () => {});
    const panel = editor(label, anatomy, correction, views, showAndFocus);
    card.classList.add("correcting");
    fill(card, heading(label), el("div.reading", {}, el("div.film", {}, views.element), panel.element));
    panel.focus();
  }

  function gone(text) {
    fill(card, heading(label), notice("success", text));
    card.focus({ preventScroll: true });
  }

  async function refresh() {
    try {
      isCurrent(await call(seriesPath(label.series_uid), { quiet: true }));
    } catch (error) {
      if (error.code === "series_not_found") gone("This series has been deleted.");
    }
  }

  show(firstLabel, firstPart);
  return card;
}

/** For a label that the archive does not hold: the picture and the files under its UID are another scan's. */
export function detachedCard(label) {
  const parts = Object.entries(label.parts).map(([name, { coverage }]) => `${name} (${coverage})`);
  return el(
    "article.card",
    { "aria-label": title(label) },
    heading(label),
    notice("warning", "This scan is not in the archive.", "So it has no picture, and nothing to download."),
    definitions([[label.status === "located" ? "Parts in view" : "Parts, at a guess", parts.join(", ")]]),
  );
}

const same = (...labels) =>
  new Set(labels.map((each) => JSON.stringify({ ...each, labelled_at: 0 }))).size === 1;

const anatomyOf = ({ status, z_mm, parts, landmarks, vertebrae, series }) => ({
  status,
  z_mm,
  parts,
  landmarks,
  vertebrae,
  images: series.images,
});

/** For an upload: when its identity expires, or that it has. */
function expiryNote(label) {
  const note = el("p.dim", { hidden: true });
  const removed = "patient ID, date, descriptions, file name and images";
  function explain({ identity_expires_at: expiresAt, identity_expired: isExpired }) {
    note.hidden = !expiresAt && !isExpired;
    if (expiresAt) fill(note, `This upload's ${removed} expire at ${moment(expiresAt)}. Its label stays.`);
    else fill(note, `This upload's ${removed} have expired or were deleted. Its label stays.`);
  }
  call(seriesPath(label.series_uid, "/custody"), { quiet: true }).then(explain, () => {});
  return note;
}

/** Why each route does or does not match. It is loaded whenever it is opened. */
function routesDetails(label) {
  const board = noticeBoard();
  const load = attempt(board, "The routes cannot be shown.", async () => {
    fill(board, buildExplanation((await call(seriesPath(label.series_uid, "/routes"))).routes));
  });
  return el(
    "details",
    { ontoggle: (event) => event.target.open && load() },
    el("summary", {}, "Routes"),
    board,
  );
}

function heading(label) {
  const explanation = EXPLANATIONS[label.status];
  return [
    el("header", {}, el("h2", {}, title(label)), badges(label), el("span.uid", {}, label.series_uid)),
    identity(label),
    explanation && notice("warning", explanation[0], plain(label.reason), " ", explanation[1]),
    label.warnings.map((warning) => notice("warning", "Note:", plain(warning))),
  ];
}

function facts(label) {
  const { z_mm, error_mm, wrists, series } = label;
  const spine = Object.keys(label.vertebrae);
  const slices = [series.thickness_mm && `${number(series.thickness_mm, 1)} mm`, series.plane, series.kernel];
  return definitions(
    [
      ["Scan length", mm(z_mm.top - z_mm.bottom)],
      ["Slices", slices.filter(Boolean).join(", ")],
      (series.modality ?? "CT") === "CT" && ["Contrast", PHASES[label.contrast] ?? "not known"],
      ["Scanner", [series.station, series.manufacturer, series.model].filter(Boolean).join(", ")],
      ["Protocol", series.protocol],
      label.located_by === "frame_of_reference" && [
        "Located by",
        "another series of the study",
        "They share a frame of reference. To correct this label, correct that series.",
      ],
      [
        "Vertebrae",
        [...new Set([spine[0], spine.at(-1)])].join(" to "),
        label.numbering === "unsure" && "Their numbering may be one off.",
      ],
      isPlaced(label) && ["Body coordinates", coordinates(label), "0: pubic symphysis. 1: clavicles."],
      isPlaced(label) &&
        error_mm !== null && ["Likely error", `within ${mm(error_mm)}`, "Nine times in ten, at the ends."],
      ["Body part tag", tagVerdict(label.body_part)],
      wrists && ["Wrists", wrists.length ? `${wrists.length} found` : "none found"],
      ["Bank", label.bank],
    ],
    ".facts",
  );
}
