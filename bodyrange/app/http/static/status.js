// The Status tab: a verdict, and then a section for each question. It keeps itself up to date.

import { call } from "./api.js";
import { button, el, fill } from "./dom.js";
import { backfill, clashes, outboxes, tags } from "./status-gateway.js";
import { buildOverview, buildUnknownVerdict, buildVerdict } from "./status-overview.js";
import { buildExplanationForm, buildRoutes } from "./status-routes.js";
import { StatusSection } from "./status-section.js";
import { audit, failedJobs } from "./status-service.js";

const REFRESH_MS = 5000;
const VIEWS = {
  Outboxes: outboxes,
  "Failed jobs": failedJobs,
  "Clashing UIDs": clashes,
  "Untagged and contradicted series": tags,
  Routes: buildRoutes,
  Backfill: backfill,
  "Audit trail": audit,
};

export async function statusPage() {
  const updated = el("span.dim");
  const verdict = el("section.verdict", { "aria-label": "Verdict", "aria-live": "polite" });
  let status = await call("v1/status"); // Asks for a token once, if need be.
  let statusError = null;

  async function overview({ fetchJson }) {
    try {
      status = await fetchJson("v1/status");
      statusError = null;
    } catch (error) {
      throw (statusError = error);
    }
    fill(updated, `As of ${new Date().toLocaleTimeString("sv")}`);
    return buildOverview(status);
  }

  function showVerdict() {
    const content = statusError ? buildUnknownVerdict(statusError) : buildVerdict(status, sections);
    if (content.textContent !== verdict.textContent) fill(verdict, content);
  }

  const sections = Object.entries({ Service: overview, ...VIEWS }).map(
    ([title, view]) => new StatusSection(title, view, showVerdict),
  );
  const refresh = (options) => Promise.all(sections.map((section) => section.load(options)));
  const header = el(
    "div.row.title",
    {},
    el("h1", {}, "Status"),
    updated,
    button("Refresh", () => refresh()),
  );
  const cards = sections.map(({ title, element }) => [element, title === "Routes" && buildExplanationForm()]);
  const page = el("div.stack.status", {}, header, verdict, cards);

  async function keepFresh() {
    if (!page.isConnected) return;
    if (!document.hidden && !document.querySelector("dialog[open]")) await refresh({ isPeriodic: true });
    setTimeout(keepFresh, REFRESH_MS);
  }

  await refresh();
  setTimeout(keepFresh, REFRESH_MS);
  return page;
}
