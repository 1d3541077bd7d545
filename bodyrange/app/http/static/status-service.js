// The Status tab's sections on failed jobs and the audit trail.

import { el, table } from "./dom.js";
import { plain, problemText } from "./messages.js";
import { count, moment } from "./words.js";

const SOURCES = { upload: "An upload", stored: "Received images", pull: "From the PACS" };
const JOB_ID = /^[0-9a-f]{32}$/;

export async function failedJobs({ fetchPage, linkSeries, buildAction, reportProblem }) {
  const { reply, rows, controls } = await fetchPage("v1/jobs?state=failed&unresolved=true", "jobs", "cursor");
  function row({ id, source, study_uid, series_uid, finished_at, error }) {
    const path = `v1/jobs/${id}`;
    const actions = [
      source !== "upload" &&
        buildAction({ verb: "Retry", path: `${path}/retry`, done: "It is queued again." }),
      buildAction({ verb: "Dismiss", path, method: "DELETE", done: "The job was removed." }),
    ];
    const what = [
      el("div", {}, SOURCES[source]),
      series_uid ? linkSeries(series_uid) : el("span.uid", {}, study_uid),
    ];
    return [moment(finished_at), what, problemText(error), el("div.row", {}, actions)];
  }
  if (!rows.length) return el("p.dim", {}, "No job has failed.");
  // A failed upload has been reported to its user, and leaves nothing undone here.
  if (rows.some((job) => job.source !== "upload"))
    reportProblem(`${reply.next ? "More than " : ""}${count(rows.length, "job has", "jobs have")} failed.`);
  return [
    el("p.dim", {}, "Remove the cause, and retry. The files of a failed upload must be uploaded again."),
    table(["When", "What", "Why", "Actions"], rows.map(row)),
    controls,
  ];
}

export async function audit({ fetchPage, linkSeries }) {
  const { rows, controls } = await fetchPage("v1/audit", "entries", "cursor");
  const row = ({ at, who, action, series_uid, detail }) => [
    moment(at),
    who,
    action.replaceAll("_", " "),
    series_uid && linkSeries(series_uid),
    JOB_ID.test(detail) ? el("span.uid", {}, `Job ${detail}`) : plain(detail).replaceAll("->", "→"),
  ];
  const columns = ["When", "Who", "Did", "Series", "Detail"];
  return [
    rows.length ? table(columns, rows.map(row)) : el("p.dim", {}, "Nothing has happened yet."),
    controls,
  ];
}
