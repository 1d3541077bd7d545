// The Status tab's sections on what lies between the scanners and the PACS.

import { deleteSeries, deleteWithForcePrompt } from "./deletion.js";
import { el, table } from "./dom.js";
import { headerText } from "./identity.js";
import { plain } from "./messages.js";
import { confirmed, notice } from "./notices.js";
import { capital, count, moment, since } from "./words.js";

const DESTINATIONS = {
  pacs: "PACS",
  webhook: "Webhook",
  commitment: "Storage commitment",
  "prior-search": "Search for priors",
};
const TAG_REMEDIES = {
  interrupted: "Send the series again from the scanner.",
  resent: "No image is missing. Set the tag in the PACS if you need it, then dismiss this.",
  incomplete: "Check on the scanner that the series is complete, and send what is missing.",
  not_stable: "Check that the workers keep up. Set the tag in the PACS if it is needed.",
};
const SET_TAG = "Look at the series, set the tag in the PACS if it is needed, and dismiss this.";

const inUrl = encodeURIComponent;
const nothing = (text) => el("p.dim", {}, text);

export async function outboxes({ fetchJson, fetchPage, linkSeries, buildAction, reportProblem }) {
  const retry = ({ destination, series_uid: uid }) =>
    buildAction({
      verb: "Retry",
      path: `v1/outbox/${inUrl(destination)}/retry?series_uid=${inUrl(uid)}`,
      done: "The series is being tried again.",
    });
  const described = ({ series_uid: uid, route }) => [
    linkSeries(uid),
    route && el("small", {}, `By the route “${route}”`),
  ];

  function waitingRow(entry) {
    const { destination, series_uid: uid, instances, since: start, error, refused } = entry;
    const loss = "What has not been accepted is not sent. Its files stay on this service's disk.";
    const refusal = ({ sop_uid, error }) => el("li", {}, el("span.uid", {}, sop_uid), " ", plain(error));
    const giveUp = buildAction({
      verb: "Give up",
      method: "DELETE",
      path: `v1/outbox/${inUrl(destination)}/${inUrl(uid)}`,
      done: "The series was given up.",
      question: ["Give up on this series?", linkSeries(uid), loss],
    });
    return [
      described(entry),
      `${count(instances, "image")}, for ${since(start)}`,
      refused.length
        ? el("ul.refused", { "aria-label": "Refused images" }, refused.map(refusal))
        : plain(error) || "None so far",
      el("div.row", {}, retry(entry), giveUp),
    ];
  }

  async function outbox({ name, series: total, instances, error }) {
    const { rows, controls } = await fetchPage(`v1/outbox?destination=${inUrl(name)}`, "series");
    const destination = DESTINATIONS[name] ?? name;
    const heading = `${destination}: ${total} series and ${count(instances, "image")} waiting`;
    const path = `v1/outbox/${inUrl(name)}/retry`;
    const retryAll = buildAction({ verb: "Retry all", path, done: "All of it is being tried again." });
    const remedy = " Remove the cause at the destination, and retry.";
    if (error) reportProblem(`${heading}, and the last try failed.`);
    return [
      el("div.row.title", {}, el("h3", {}, heading), retryAll),
      error && notice("warning", "The last try failed.", plain(error), remedy),
      table(["Series", "Waiting", "Error", "Actions"], rows.map(waitingRow)),
      controls,
    ];
  }

  function givenUpRow(entry) {
    const { destination, series_uid: uid, instances } = entry;
    const run = () => deleteSeries(uid, linkSeries(uid));
    const remove = buildAction({ verb: "Delete series", path: uid, run, done: "The series was deleted." });
    return [
      described(entry),
      DESTINATIONS[destination] ?? destination,
      count(instances, "image"),
      el("div.row", {}, retry(entry), destination === "pacs" && remove),
    ];
  }

  const [{ destinations }, givenUp, lost] = await Promise.all([
    fetchJson("v1/outbox?limit=1"),
    fetchPage("v1/outbox?destination=all&state=given_up", "series"),
    fetchJson("v1/outbox?state=given_up&limit=1"),
  ]);
  const lostCount = lost.destinations.find(({ name }) => name === "pacs")?.series;
  if (lostCount) reportProblem(`The PACS lacks images of ${lostCount} series that were given up.`);
  return [
    destinations.length
      ? await Promise.all(destinations.map(outbox))
      : nothing("Nothing is waiting to be sent."),
    givenUp.rows.length > 0 && [
      el("h3", {}, "Given up"),
      nothing("The destination has not accepted these images. Retry once it can."),
      table(["Series", "To", "Not sent", "Actions"], givenUp.rows.map(givenUpRow)),
      givenUp.controls,
    ],
  ];
}

export async function tags({ fetchPage, linkSeries, buildAction, reportProblem }) {
  const { reply, rows, controls } = await fetchPage("v1/tags/problems", "series");
  if (!rows.length) return nothing("No series has left untagged, or with a tag that its label contradicts.");
  const { untagged, contradicted } = reply.counts;
  const summary = `${untagged} series left untagged, and ${contradicted} with a tag that the label contradicts.`;
  reportProblem(summary);
  const row = ({ at, series_uid: uid, sender, kind, code, written, found, reason }) => [
    moment(at),
    [linkSeries(uid), sender && el("small", {}, `From ${sender}`)],
    kind === "untagged" ? "No tag" : written,
    found ?? "Not located",
    [plain(reason), el("div.dim", {}, TAG_REMEDIES[code] ?? SET_TAG)],
    buildAction({
      verb: "Dismiss",
      method: "DELETE",
      path: `v1/series/${inUrl(uid)}/problems/${kind}`,
      done: "The problem was dismissed.",
    }),
  ];
  const columns = ["When", "Series", "Left with", "Label now", "Why", "Actions"];
  return [el("p", {}, summary), table(columns, rows.map(row)), controls];
}

export async function clashes({ fetchPage, linkSeries, buildAction, reportProblem }) {
  const [found, versions] = await Promise.all([
    fetchPage("v1/clashes", "series"),
    fetchPage("v1/clashes", "versions"),
  ]);
  const patient = (header) => (header && headerText(header)) || "An unnamed patient";

  function row({ since: start, series_uid: uid, study_uid, instances, sender, forwarded, owner, other }) {
    const path = `v1/clashes/${inUrl(uid)}`;
    const images = `${count(instances, "image")}${sender ? ` from ${sender}` : ""}`;
    const named = () => el("p", {}, `${patient(other)}: ${images}.`);
    const loss = forwarded
      ? "The PACS accepted them, but may have kept the first patient's images under these UIDs instead."
      : "The PACS does not have them: these may be the only copies.";
    const run = async () =>
      (await confirmed("Delete the second patient's images?", "Delete them", named(), loss)) &&
      deleteWithForcePrompt(path, named());
    return [
      moment(start),
      [el("div", {}, patient(owner)), el("span.uid", {}, `Study ${study_uid}`)],
      [
        el("div", {}, patient(other)),
        el("div", {}, `${images}, ${forwarded ? "forwarded" : "not forwarded"}`),
        el("span.uid", {}, `Series ${uid}`),
      ],
      buildAction({ verb: "Delete them", path, run, done: "Their copies here were deleted." }),
    ];
  }

  function versionRow({ series_uid: uid, instances }) {
    const run = () => deleteSeries(uid, linkSeries(uid));
    const remove = buildAction({ verb: "Delete series", path: uid, run, done: "The series was deleted." });
    return [linkSeries(uid), count(instances, "image"), remove];
  }

  if (found.rows.length) reportProblem("Images have come under another patient's UIDs.");
  if (versions.rows.length) reportProblem("Different images have come under one UID.");
  return [
    found.rows.length
      ? [
          nothing(
            "Check both patients in the PACS. Send the second patient's images again with new UIDs, and then delete them here.",
          ),
          table(["Since", "First patient", "Second patient", "Actions"], found.rows.map(row)),
          found.controls,
        ]
      : nothing("No images have come under another patient's UIDs."),
    versions.rows.length > 0 && [
      el("h3", {}, "Several versions of one image"),
      nothing("These stay on disk, because the PACS may have kept another version. Check them there."),
      table(["Series", "Kept", "Actions"], versions.rows.map(versionRow)),
      versions.controls,
    ],
  ];
}

export async function backfill({ fetchJson }) {
  const { runs } = await fetchJson("v1/backfill");
  const row = (run) => [
    `${run.first ?? "The beginning"} to ${run.last ?? "today"}` +
      (run.kind === "backfill" ? "" : ` (${run.kind})`),
    [
      capital(run.state),
      run.state !== "done" && run.day && ` at ${run.day}`,
      el("div.bad", {}, plain(run.error)),
    ],
    `${run.labelled} labelled, ${run.known} known already, ${run.failed} failed`,
    moment(run.updated_at),
  ];
  if (!runs.length) return nothing("No backfill has been started.");
  return table(["Studies of", "State", "Series", "Last heard of"], runs.map(row));
}
