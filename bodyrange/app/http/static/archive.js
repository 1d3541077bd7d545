// The Archive tab: series by study. The search is in the address, so Back and bookmarks work.

import { call, download } from "./api.js";
import { address, button, definitions, el, fill } from "./dom.js";
import { seriesFacts, studyFacts, studyKey } from "./identity.js";
import { plain } from "./messages.js";
import { attempt, notice, noticeBoard } from "./notices.js";
import { loadPicture } from "./picture.js";
import { PAGING, searchForm } from "./searching.js";
import { badges, tagVerdict, title } from "./words.js";

const PAGE_SIZE = 12;
const LAST_SEARCH = "bodyrange-search";

export const lastSearch = () => sessionStorage.getItem(LAST_SEARCH) ?? "#archive";
export const backToArchive = () => el("a.back", { href: lastSearch() }, "← Back to the results");

export async function archivePage(anatomy, query) {
  sessionStorage.setItem(LAST_SEARCH, location.hash);
  const board = noticeBoard();
  const filters = new URLSearchParams([...query].filter(([name, value]) => value && !PAGING.includes(name)));
  const save = () => download(`v1/series?${filters}&format=csv`, "series.csv");
  const form = searchForm(anatomy, query, button("Export CSV", attempt(board, "The export failed.", save)));
  const results = await call(`v1/series?${query}&limit=${PAGE_SIZE}`).then(
    (page) => [
      page.total > 0 && el("p", {}, `${page.total.toLocaleString("en")} series`),
      studies(page.series, query, filters),
      paging(page, query, filters),
    ],
    (error) => notice("error", "The search failed.", error.message),
  );
  return el("div", {}, el("h1", {}, "Archive"), form, board, results);
}

const isLaterPage = (query) => query.has("before") || query.has("after");

function studies(labels, query, filters) {
  if (labels.length) {
    const groups = [...Map.groupBy(labels, studyKey).values()];
    return el(
      "div.results",
      {},
      groups.map((series) => study(series, query)),
    );
  }
  if (isLaterPage(query))
    return el("p.empty", {}, "No series is left on this page. Go back to the newer ones.");
  return el(
    "p.empty",
    {},
    filters.size ? "No series matches this search." : "The archive is empty. Label a series first.",
  );
}

function paging({ next, previous }, query, filters) {
  const link = (text, url, side) =>
    url &&
    el("a.button", { href: `#archive?${filters}&${side}=${new URL(url).searchParams.get(side)}` }, text);
  return el(
    "nav.row.paging",
    { "aria-label": "Paging" },
    isLaterPage(query) && el("a.button", { href: `#archive?${filters}` }, "Newest"),
    link("Newer", previous, "after"),
    link("Older", next, "before"),
  );
}

function study(labels, query) {
  const [first] = labels;
  const { study_uid } = first;
  const facts = definitions(studyFacts(first), ".identity");
  const whole = study_uid && !query.has("study_uid") && address("archive", { study_uid });
  const header = el(
    "header",
    {},
    facts.children.length ? facts : el("span.dim", {}, "No patient or study is named"),
    whole && el("a", { href: whole }, "Whole study"),
  );
  const section = el(
    "section.study",
    {},
    header,
    el(
      "ul",
      {},
      labels.map((label) => result(label, query)),
    ),
  );
  section.style.setProperty("--series", labels.length);
  return section;
}

function thumbnail(label) {
  const place = el("div.thumbnail", {}, label.z_mm ? "Loading the picture…" : "No picture");
  const show = (content) => fill(place, content);
  if (label.z_mm)
    loadPicture(label).then(
      ({ image }) => show(image),
      () => show("No picture"),
    );
  return place;
}

function result(label, query) {
  const href = address("series", { uid: label.series_uid, part: query.get("part") });
  const whole = Object.keys(label.parts)
    .filter((name) => label.parts[name].coverage === "complete")
    .map((name) => name.split("_").reverse().join(" "));
  const text = el(
    "div.summary",
    {},
    el("strong", {}, title(label)),
    badges(label),
    definitions(seriesFacts(label), ".identity"),
    el(
      "small",
      {},
      plain(label.reason) || (whole.length ? `Complete: ${whole.join(", ")}` : "No part is complete"),
    ),
    el("small", {}, `Tag: ${tagVerdict(label.body_part)}`),
    el("span.uid", {}, label.series_uid),
  );
  return el("li", {}, el("a", { href }, thumbnail(label), text));
}
