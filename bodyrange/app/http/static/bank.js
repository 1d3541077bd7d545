// The site's prototypes, and the switch between its bank and the shipped one.

import { call } from "./api.js";
import { button, el, fill, table } from "./dom.js";
import { seriesLinks } from "./identity.js";
import { attempt, confirmed, notice, noticeBoard } from "./notices.js";
import { count, landmarkName, number } from "./words.js";

export async function bankPage() {
  const [bank, { prototypes }] = await Promise.all([call("v1/bank"), call("v1/prototypes")]);
  const board = noticeBoard();
  const seriesLink = seriesLinks();
  const page = el("div.bank", { tabindex: -1 });

  const change = (title, ...request) =>
    attempt(board, title, async () => {
      await call(...request);
      const next = await bankPage();
      page.replaceWith(next);
      next.focus();
    });
  const switchTo = (body) => change("The bank was not switched.", "v1/bank", { method: "PUT", body });

  const measure = attempt(board, "The error was not measured.", async () => {
    const trial = await call("v1/bank/trial", { method: "POST" });
    const use = button("Switch to this bank", switchTo({ use: "site", id: trial.id }), ".primary");
    fill(board, trialView(trial), trial.id !== bank.id && use);
  });

  function row({ series_uid: uid, landmarks, in_use }) {
    const remove = change("It was not removed.", `v1/prototypes/${encodeURIComponent(uid)}`, {
      method: "DELETE",
    });
    const loss =
      "It leaves the bank in use at once, which changes later labels. The series keeps its correction.";
    const ask = async (event) =>
      event.detail <= 1 && // A double click's second half would hit the row that takes this one's position.
      (!in_use || (await confirmed("Remove this prototype?", "Remove it", loss))) &&
      remove();
    return el(
      "li",
      {},
      el(
        "div.summary",
        {},
        seriesLink(uid),
        el("small", {}, Object.keys(landmarks).map(landmarkName).join(", ")),
      ),
      el(`span.badge${in_use ? ".located" : ""}`, {}, in_use ? "In use" : "Not in use"),
      button("Remove", ask),
    );
  }

  const own = bank.site_prototypes > 0;
  return fill(
    page,
    el("h1", {}, "Bank"),
    el(
      "section.card",
      {},
      el(
        "header",
        {},
        el("h2", {}, own ? "This site's bank is in use" : "The shipped bank is in use"),
        el("span.uid", {}, bank.id),
      ),
      el(
        "p",
        {},
        `New series are matched against ${count(bank.prototypes, "prototype")}, ${bank.site_prototypes || "none"} from this site.`,
      ),
      el(
        "div.row",
        {},
        prototypes.length > 0 && button("Measure the error", measure),
        own && button("Go back to the shipped bank", switchTo({ use: "shipped" })),
      ),
      board,
    ),
    el("h2", {}, "This site's prototypes"),
    prototypes.length
      ? el("ul.prototypes", {}, prototypes.map(row))
      : el("p.empty", {}, "None yet. Open a series, correct its landmarks, and add it to the bank."),
  );
}

function trialView(trial) {
  const { prototypes } = trial;
  const error = (value, otherwise) => (value === null ? otherwise : `${number(value, 1)} mm`);
  const noEnds = trial.organ_ends ? "none located" : "not measured";
  const figures = table(
    ["On this site's prototypes", "Before: shipped bank", "After: this site's bank"],
    [
      ["Located", `${trial.located_before} of ${prototypes}`, `${trial.located_after} of ${prototypes}`],
      [
        "Error of the scan's place",
        error(trial.before_mm, "none located"),
        error(trial.after_mm, "none located"),
      ],
      [
        "Error of the organs' ends",
        error(trial.organ_ends_before_mm, noEnds),
        error(trial.organ_ends_after_mm, noEnds),
      ],
    ],
  );
  const ends = trial.organ_ends
    ? `Organs are measured at the ${count(trial.organ_ends, "end")} that you have set, before the atlas refines them.`
    : "Set the ends of some organs in the prototypes to have those measured.";
  const grew = (before, after) => before !== null && after > before;
  const worse =
    trial.located_after < trial.located_before ||
    (trial.located_after === trial.located_before &&
      (grew(trial.before_mm, trial.after_mm) || grew(trial.organ_ends_before_mm, trial.organ_ends_after_mm)));
  return el(
    "div.trial",
    {},
    el("div.figures", {}, figures),
    el(
      "p.dim",
      {},
      `Each prototype is left out of the bank while it is located. Errors are means over the located ones. ${ends}`,
    ),
    prototypes < 2 &&
      notice("warning", "One prototype cannot show a gain.", "Left out, it has no other to learn from."),
    worse && notice("warning", "Some of it got worse.", "Check the prototypes' landmarks before you switch."),
  );
}
