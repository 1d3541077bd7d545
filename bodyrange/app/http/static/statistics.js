// @ts-check
// The Statistics tab: wrong and empty tags by scanner, protocol and month. Each bar opens its series.

import { call, download } from "./api.js";
import { button, definitions, el } from "./dom.js";
import { attempt, noticeBoard } from "./notices.js";
import { capital, count, number } from "./words.js";

const MAX_FILTER_VALUES = 64; // The API's limit.
const FIRST_ROW_COUNT = 15;
const FORM_FIELDS = ["date_from", "date_to", "modality"];

/**
 * @typedef {[string, string][]} FilterList
 * @typedef {{value: string | null, series: number, tag_wrong: number, tag_empty: number}} Group
 * @typedef {"station" | "protocol" | "month"} Dimension
 * @typedef {{column: "tag_wrong" | "tag_empty", name: string, filter: [string, string]}} TagFault
 */

/** @type {TagFault[]} */
const TAG_FAULTS = [
  { column: "tag_wrong", name: "wrong", filter: ["agrees", "false"] },
  { column: "tag_empty", name: "empty", filter: ["stated", "none"] },
];

/**
 * Fetches the groups of `dimension`. Values that differ only in case are merged, as the filters merge them.
 * @param {Dimension} dimension
 * @param {URLSearchParams} query
 */
async function fetchGroups(dimension, query) {
  /** @type {{groups: any[]}} */
  const { groups } = await call(`v1/statistics?${new URLSearchParams([...query, ["group_by", dimension]])}`);
  return [...Map.groupBy(groups, (group) => group[dimension]?.toLowerCase()).values()].map((rows) => {
    const sumColumn = (/** @type {string} */ column) => rows.reduce((total, row) => total + row[column], 0);
    const [series, tag_wrong, tag_empty] = ["series", "tag_wrong", "tag_empty"].map(sumColumn);
    return /** @type {Group} */ ({ value: rows[0][dimension], series, tag_wrong, tag_empty });
  });
}

/**
 * Returns `query` narrowed to exactly the series of `group`, or null if no filter can express that.
 * @param {URLSearchParams} query
 * @param {Dimension} dimension
 * @param {Group} group
 * @param {Group[]} groups All groups of `dimension`.
 */
function narrowQuery(query, dimension, { value }, groups) {
  const narrowed = new URLSearchParams(query);
  if (dimension === "month" && value) {
    const [year, month] = value.split("-").map(Number);
    const [first, last] = [`${value}-01`, `${value}-${new Date(year, month, 0).getDate()}`];
    if (first > (query.get("date_from") ?? "")) narrowed.set("date_from", first);
    if (last < (query.get("date_to") ?? "9")) narrowed.set("date_to", last);
  } else if (dimension === "month") narrowed.set("not_date_from", "0001-01-01");
  else {
    if (value) narrowed.set(dimension, value);
    // The filter `protocol` matches substrings, and a null field matches only negated filters.
    const isAlsoMatched = (/** @type {string} */ other) =>
      !value || (dimension === "protocol" && other.toLowerCase().includes(value.toLowerCase()));
    for (const { value: other } of groups)
      if (other && other !== value && isAlsoMatched(other)) narrowed.append(`not_${dimension}`, other);
  }
  return narrowed.getAll(`not_${dimension}`).length > MAX_FILTER_VALUES ? null : narrowed;
}

/**
 * Returns a link to the series of `query` that have `fault`.
 * @param {URLSearchParams | null} query
 * @param {TagFault} fault
 */
function buildArchiveUrl(query, fault) {
  return query && `#archive?${new URLSearchParams([...query, fault.filter])}`;
}

/**
 * @param {number} part
 * @param {number} total
 */
function formatShare(part, total) {
  return `${number((100 * part) / total)}\u00a0%`;
}

/**
 * Returns a bar chart with one bar per group and fault. All bars have one scale.
 * @param {string} title
 * @param {Dimension} dimension
 * @param {Group[]} groups
 * @param {URLSearchParams} query
 */
function buildChart(title, dimension, groups, query) {
  const maxCount = groups.reduce((max, group) => Math.max(max, group.tag_wrong, group.tag_empty), 1);
  const buildGroup = (/** @type {Group} */ group) => {
    const name = group.value ?? (dimension === "month" ? "No date" : "Not stated");
    const narrowed = narrowQuery(query, dimension, group, groups);
    const bars = TAG_FAULTS.map((fault) => {
      const total = group[fault.column];
      const text = `${name}: ${total} of ${group.series} series with the tag ${fault.name}`;
      const href = total > 0 && buildArchiveUrl(narrowed, fault);
      const share = dimension !== "month" && total > 0 && ` (${formatShare(total, group.series)})`;
      const caption = el("span", {}, total.toLocaleString("en"), share);
      const bar = el(
        `a.chart-bar.${fault.name}`,
        { href, title: text, "aria-label": text },
        el("i"),
        caption,
      );
      bar.style.setProperty("--share", `${total / maxCount}`);
      return bar;
    });
    const link = el("a", { href: narrowed && `#statistics?${narrowed}` }, name);
    return el(
      "li",
      {},
      el("div.chart-name", {}, link, el("small", {}, count(group.series, "series", "series"))),
      el("div.chart-bars", {}, bars),
    );
  };
  const countFaults = (/** @type {Group} */ group) => group.tag_wrong + group.tag_empty;
  const isTimeline = dimension === "month";
  // The timeline is laid out in reverse, so that it starts scrolled to the latest month.
  const sorted = isTimeline
    ? groups.toSorted((a, b) => (b.value ?? "").localeCompare(a.value ?? ""))
    : groups.toSorted((a, b) => countFaults(b) - countFaults(a));
  const shown = isTimeline ? sorted : sorted.slice(0, FIRST_ROW_COUNT);
  const list = el(isTimeline ? "ul.chart.timeline" : "ul.chart", {}, shown.map(buildGroup));
  const showAll = button(`Show all ${sorted.length}`, () => {
    list.append(...sorted.slice(shown.length).map(buildGroup));
    showAll.remove();
  });
  const legend = TAG_FAULTS.map(({ name }) => el(`span.legend.${name}`, {}, `${capital(name)} tag`));
  const header = el("header", {}, el("h2", {}, title), legend);
  return el(
    `section.card.by-${dimension}`,
    { "aria-label": title },
    header,
    list,
    shown.length < sorted.length && showAll,
  );
}

/** @param {URLSearchParams} query */
function buildFilterForm(query) {
  const otherFilters = [...query].filter(([name]) => !FORM_FIELDS.includes(name));
  const buildField = (/** @type {string} */ caption, /** @type {string} */ name, type = "date") =>
    el(
      "label",
      {},
      caption,
      el("input", { type, name, id: `statistics-${name}`, value: query.get(name), size: 6 }),
    );
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    const fields = /** @type {FilterList} */ ([...new FormData(form)]).filter(([, value]) => value);
    location.hash = `statistics?${new URLSearchParams([...fields, ...otherFilters])}`;
  };
  const chips = otherFilters.map(([name, value]) =>
    el("span.chip", {}, `${capital(name.replaceAll("_", " "))}: ${value}`),
  );
  const form = el(
    "form.row.search",
    { onsubmit },
    buildField("From", "date_from"),
    buildField("To", "date_to"),
    buildField("Modality", "modality", "text"),
    el("button.primary", { id: "statistics-apply" }, "Apply"),
    query.size > 0 && el("a.button", { href: "#statistics" }, "Clear the filters"),
    chips.length > 0 && el("div.row.chips", {}, chips),
  );
  return form;
}

/**
 * @param {any} totals The only group of `GET /v1/statistics` without `group_by`.
 * @param {URLSearchParams} query
 */
function buildTotals(totals, query) {
  const board = noticeBoard();
  const buildExport = (
    /** @type {string} */ caption,
    /** @type {string} */ path,
    /** @type {string} */ name,
  ) =>
    button(
      caption,
      attempt(board, "The export failed.", () => download(`${path}&${query}`, name)),
    );
  const gauges = [
    ["Series", totals.series.toLocaleString("en"), `In ${count(totals.studies, "study", "studies")}`],
    ["Located", totals.located.toLocaleString("en"), formatShare(totals.located, totals.series)],
    ["Right tag", totals.tag_right.toLocaleString("en"), formatShare(totals.tag_right, totals.series)],
    ...TAG_FAULTS.map((fault) => [
      `${capital(fault.name)} tag`,
      el("a", { href: buildArchiveUrl(query, fault) }, totals[fault.column].toLocaleString("en")),
      formatShare(totals[fault.column], totals.series),
    ]),
  ];
  const exports = [
    buildExport(
      "Export the counts",
      "v1/statistics?format=csv&group_by=station&group_by=protocol&group_by=month",
      "statistics.csv",
    ),
    buildExport("Export the proposed tags", "v1/tags/corrections?format=csv", "corrections.csv"),
  ];
  const explanation = "The tag is BodyPartExamined. It counts as right or wrong only on a located series.";
  return el(
    "section.card",
    { "aria-label": "Totals" },
    definitions(gauges, ".gauges"),
    el("p.dim", {}, explanation),
    el("div.row", {}, exports),
    board,
  );
}

/**
 * @param {unknown} _anatomy
 * @param {URLSearchParams} query Any search filters.
 */
export async function buildStatisticsPage(_anatomy, query) {
  const [{ groups }, stations, protocols, months] = await Promise.all([
    call(`v1/statistics?${query}`),
    fetchGroups("station", query),
    fetchGroups("protocol", query),
    fetchGroups("month", query),
  ]);
  const emptyText = query.size
    ? "No series matches these filters."
    : "The archive is empty. Label a series first.";
  const content = groups[0]?.series
    ? [
        buildTotals(groups[0], query),
        el(
          "div.charts",
          {},
          buildChart("By scanner", "station", stations, query),
          buildChart("By protocol", "protocol", protocols, query),
          buildChart("By month", "month", months, query),
        ),
      ]
    : el("p.empty", {}, emptyText);
  return el("div.stack.statistics", {}, el("h1", {}, "Statistics"), buildFilterForm(query), content);
}
