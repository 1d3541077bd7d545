// @ts-check
// Routes: their conditions and deliveries, the series that they skipped, and why a series does or does not match.

import { call } from "./api.js";
import { address, el, fill, table } from "./dom.js";
import { headerText } from "./identity.js";
import { plain } from "./messages.js";
import { attempt, notice, noticeBoard } from "./notices.js";
import { capital, count, moment, partTitle } from "./words.js";

/** @typedef {import("./status-section.js").SectionTools} SectionTools */

const MAX_EXPLAINED_SERIES = 20;

/** @param {unknown} value A value of a filter or of a label field. */
function formatValue(value) {
  if (value === null) return "none";
  if (Array.isArray(value)) return value.join(", ") || "none";
  return typeof value === "object" ? JSON.stringify(value) : String(value);
}

/** @param {string} name */
function formatName(name) {
  return capital(name.replaceAll("_", " "));
}

/** @param {any} delivery */
function describeDelivery({ state, instances, error }) {
  const total = instances ? `, ${count(instances, "image")} accepted` : "";
  return [formatName(state) + total, error && el("div.bad", {}, plain(error))];
}

/**
 * @param {string} name The route's name.
 * @param {SectionTools} tools
 */
async function buildDeliveries(name, { fetchPage, linkSeries }) {
  const path = `v1/routes/${encodeURIComponent(name)}/deliveries`;
  const { rows, controls } = await fetchPage(path, "deliveries", "cursor");
  const buildRow = (/** @type {any} */ delivery) => [
    moment(delivery.accepted_at ?? delivery.queued_at),
    linkSeries(delivery.series_uid),
    delivery.destination,
    describeDelivery(delivery),
  ];
  return [
    el("h3", {}, `Sent by “${name}”`),
    rows.length
      ? table(["When", "Series", "To", "State"], rows.map(buildRow))
      : el("p.dim", {}, "Nothing yet."),
    controls,
  ];
}

/** @param {SectionTools} tools */
export async function buildRoutes(tools) {
  const { fetchPage, linkSeries, buildAction, buildToggle, reportProblem } = tools;
  const [skipped, contradicted] = await Promise.all([
    fetchPage("v1/routes", "skipped"),
    fetchPage("v1/routes", "contradicted"),
  ]);
  /** @type {{routes: any[], error: string | null}} */
  const { routes, error } = skipped.reply;
  if (!routes.length && !error) return el("p.dim", {}, "No routes are set up.");
  if (error) reportProblem("The routes file has an error.");
  for (const route of routes) {
    if (route.skipped) reportProblem(`The route “${route.name}” skipped ${route.skipped} series.`);
    if (route.contradicted)
      reportProblem(
        `The route “${route.name}” sent ${route.contradicted} series on a label that has changed.`,
      );
  }
  const toggles = routes.map(({ name }) => buildToggle("What it sent", `deliveries ${name}`));
  const buildRouteRow = (/** @type {any} */ route, /** @type {number} */ index) => [
    route.name,
    Object.entries(route.conditions).map(([name, value]) =>
      el("div", {}, `${formatName(name)}: ${formatValue(value)}`),
    ),
    partTitle(route.send),
    route.to.join(", "),
    `${route.sent} sent, ${route.waiting} waiting${route.held ? ` (${route.held} held)` : ""}, ` +
      `${route.given_up} given up, ${route.skipped} skipped`,
    toggles[index].control,
  ];
  const buildIncidentRow = (/** @type {any} */ { at, route, series_uid: uid, reason }, kind = "skipped") => {
    const [name, series] = [route, uid].map(encodeURIComponent);
    const sendPath = `v1/routes/${name}/send?series_uid=${series}`;
    const actions = [
      kind === "skipped" &&
        buildAction({ verb: "Send anyway", path: sendPath, done: "The series is being sent." }),
      buildAction({
        verb: "Dismiss",
        method: "DELETE",
        path: `v1/series/${series}/problems/${kind}?route=${name}`,
        done: "The problem was dismissed.",
      }),
    ];
    return [moment(at), route, linkSeries(uid), plain(reason), el("div.row", {}, actions)];
  };
  const incidentColumns = ["When", "Route", "Series", "Why", "Actions"];
  return [
    error && notice("warning", "The routes file has an error. The old routes stay in force.", plain(error)),
    table(["Route", "Conditions", "Sends", "To", "Series", "Actions"], routes.map(buildRouteRow)),
    await Promise.all(routes.map(({ name }, index) => toggles[index].isOpen && buildDeliveries(name, tools))),
    contradicted.rows.length > 0 && [
      el("h3", {}, "Series sent on a label that has changed"),
      el("p.dim", {}, "Check what the destination has made of each one, and then dismiss it."),
      table(
        incidentColumns,
        contradicted.rows.map((row) => buildIncidentRow(row, "misrouted")),
      ),
      contradicted.controls,
    ],
    skipped.rows.length > 0 && [
      el("h3", {}, "Skipped series"),
      el("p.dim", {}, "Look at each one. Send it anyway if the destination needs it, or else dismiss it."),
      table(
        incidentColumns,
        skipped.rows.map((row) => buildIncidentRow(row)),
      ),
      skipped.controls,
    ],
  ];
}

/**
 * Returns each route's result for one series, with the conditions that failed.
 * @param {any[]} routes The `routes` of `GET /v1/series/{uid}/routes`.
 */
export function buildExplanation(routes) {
  const buildRow = (/** @type {any} */ { name, matched, conditions, deliveries, skipped, notes }) => {
    const failures = conditions
      .filter((/** @type {any} */ condition) => !condition.passed)
      .map(
        (/** @type {any} */ { filter, expected, actual }) =>
          `${formatName(filter)}: the route asks for ${formatValue(expected)}; the series has ${formatValue(actual)}.`,
      );
    const reasons = [skipped, ...failures, ...notes].filter(Boolean);
    return [
      name,
      skipped ? "Skipped" : matched ? "Matches" : "Does not match",
      reasons.map((reason) => el("div", {}, plain(reason))),
      deliveries.map((/** @type {any} */ delivery) =>
        el("div", {}, `${delivery.destination}: `, describeDelivery(delivery)),
      ),
    ];
  };
  if (!routes.length) return el("p.dim", {}, "No routes are set up.");
  return table(["Route", "Result", "Why", "Deliveries"], routes.map(buildRow));
}

/** Returns a form that finds series and explains every route for each. */
export function buildExplanationForm() {
  const title = "Why was a series sent, or not sent?";
  const input = el("input", { type: "search", required: true, maxlength: 256 });
  const board = noticeBoard();
  const buildSeries = (/** @type {any} */ { series_uid: uid, routes, ...header }) => [
    el("h3", {}, el("a", { href: address("series", { uid }) }, headerText(header) || uid)),
    buildExplanation(routes),
  ];
  const explainMatches = attempt(board, "The search failed.", async () => {
    const query = new URLSearchParams({ q: input.value.trim(), limit: `${MAX_EXPLAINED_SERIES}` });
    const { series, next } = await call(`v1/routes/explain?${query}`);
    const caption = series.length
      ? `As of ${moment(Date.now())}.`
      : "No labelled series matches this search.";
    fill(
      board,
      el("p.dim", {}, caption, next && ` These are the newest ${series.length}.`),
      series.map(buildSeries),
    );
  });
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    explainMatches();
  };
  const field = el("label.wide", {}, "Patient ID, accession or UID", input);
  const form = el("form.row.search", { onsubmit }, field, el("button", {}, "Explain"));
  return el("section.card", { "aria-label": title }, el("h2", {}, title), form, board);
}
