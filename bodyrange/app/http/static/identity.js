// Who and what a series is, wherever one appears.

import { call, seriesPath } from "./api.js";
import { address, definitions, el, fill } from "./dom.js";
import { count, title } from "./words.js";

const CAPTION_TTL_MS = 4000;

export const studyFacts = (label) => [
  ["Patient", label.patient_id],
  ["Accession", label.accession],
  ["Date", label.series.date],
  ["Study", label.series.study_description],
];

export function seriesFacts({ series }) {
  const number = series.number !== null && `${series.number}`;
  return [
    ["Series", [number, series.description].filter(Boolean).join(" · ")],
    ["Images", series.images?.toLocaleString("en")],
    ["File", series.file_name],
  ];
}

export const identity = (label) => definitions([...studyFacts(label), ...seriesFacts(label)], ".identity");

/** The same in one line. */
export function identityText({ patient_id, accession, series }) {
  const images = series.images && count(series.images, "image");
  const facts = [patient_id, accession, series.date, series.description, images, series.file_name];
  return facts.filter(Boolean).join(" · ");
}

/** The same for the flat fields that the Status tab's lists have. */
export const headerText = (header) => identityText({ ...header, series: header });

/** A function that makes a link to a series from its UID alone. A caption is reloaded after `CAPTION_TTL_MS`. */
export function seriesLinks() {
  const captions = new Map();

  async function loadCaption(uid) {
    try {
      const custody = await call(seriesPath(uid, "/custody"), { quiet: true });
      if (!custody.source) return { text: `${headerText(custody) || "An unnamed series"} · no label yet` };
      const label = await call(seriesPath(uid), { quiet: true });
      return { text: [identityText(label), title(label)].filter(Boolean).join(" · "), isLinked: true };
    } catch (error) {
      return { text: error.code === "series_not_found" ? "Not held by this service" : "" };
    }
  }

  return (uid) => {
    const link = el("span.series-link");
    const earlier = captions.get(uid);
    if (!(earlier?.expiresAt > Date.now()))
      captions.set(uid, { ...earlier, expiresAt: Date.now() + CAPTION_TTL_MS, loading: loadCaption(uid) });
    const entry = captions.get(uid);
    let shownText;
    function show({ text = "", isLinked } = {}) {
      if (text === shownText) return; // Keeps the focus on the link.
      const caption = isLinked ? el("a", { href: address("series", { uid }) }, text) : el("span", {}, text);
      fill(link, caption, el("span.uid", {}, uid));
      shownText = text;
    }
    show(entry.caption);
    entry.loading.then((caption) => show((entry.caption = caption)));
    return link;
  };
}

/** Equal for the series of one study. A volume is a study of its own. */
export const studyKey = (label) => JSON.stringify([label.study_uid ?? label.series_uid, label.patient_id]);
