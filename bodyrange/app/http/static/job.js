// One upload: its progress, and then its results. The tab remembers its jobs, so a reload loses none.

import { call, seriesPath, upload } from "./api.js";
import { button, el, fill } from "./dom.js";
import { studyKey } from "./identity.js";
import { plain, problemText } from "./messages.js";
import { notice } from "./notices.js";
import { detachedCard, seriesCard } from "./series.js";
import { count } from "./words.js";

const KEY = "bodyrange-jobs";
const MOST_REMEMBERED = 10;
const FIRST_SKIPPED = 100;
const RETRY_MS = 2000;
const STATES = { queued: "Waiting for a worker", running: "Labelling" };
const MAY_HAVE_ARRIVED =
  "If it was just ending, all of it may have arrived: then its series will be in the Archive.";

let isUnloading = false; // Leaving the page fails its uploads, which must stay remembered.
addEventListener("pagehide", () => (isUnloading = true));
addEventListener("pageshow", () => (isUnloading = false));

const remembered = () => JSON.parse(sessionStorage.getItem(KEY) ?? "[]");
const remember = (jobs) => sessionStorage.setItem(KEY, JSON.stringify(jobs.slice(0, MOST_REMEMBERED)));
const forget = (id) => remember(remembered().filter((job) => job.id !== id));

class JobView {
  constructor(anatomy) {
    this.anatomy = anatomy;
    this.name = null;
    this.status = el("span", { role: "status" }, "Reading");
    this.progress = el("progress", { "aria-label": "Progress" });
    this.line = el("div.row.job-line", {}, this.status, this.progress);
    this.element = el("section.job", {}, this.line);
  }

  say(text) {
    const line = [this.name, text].filter(Boolean).join(": ");
    if (this.status.textContent !== line) fill(this.status, line);
  }

  end(text, ...results) {
    this.say(text);
    fill(this.element, fill(this.line, this.status), results);
  }

  /** Waits for the job's end, and shows it. A service that is away for a while is waited for too. */
  async follow(id) {
    this.progress.removeAttribute("value");
    for (let wait = 0; ; wait = 1) {
      try {
        const job = await call(`v1/jobs/${id}?wait=${wait}`);
        if (!(job.state in STATES)) return await this.show(job);
        this.say(STATES[job.state]);
      } catch (error) {
        if (error.status < 500) return this.lost(id, error);
        this.say("The service does not answer. Trying again");
        await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
      }
    }
  }

  lost(id, error) {
    const again = button("Try again", () => this.follow(id));
    if (error.code === "job_not_found") {
      forget(id);
      this.end(
        "",
        notice("warning", "This result has expired or was deleted.", "Its series may be in the Archive."),
      );
    } else
      this.end("", notice("error", "The job's result cannot be shown.", error.message), el("div", {}, again));
  }

  async show(job) {
    const studies = Map.groupBy(job.series, (label) => studyKey(label));
    const cards = [...studies.values()].flat().map((label) => card(label, this.anatomy));
    const text = job.state === "done" ? count(job.series.length, "series", "series") : job.state;
    const { true: failed = [], false: others = [] } = Object.groupBy(job.skipped, ({ code }) =>
      Boolean(code),
    );
    this.end(text, outcome(job), unread(failed), await Promise.all(cards), skipped(others));
  }
}

export function rememberedJobs(anatomy) {
  return remembered().map(({ id, name, isUploading }) => {
    const view = Object.assign(new JobView(anatomy), { name });
    if (isUploading) {
      forget(id);
      view.end(
        "",
        notice("error", "A reload interrupted this upload.", "Upload it again. ", MAY_HAVE_ARRIVED),
      );
    } else view.follow(id);
    return view.element;
  });
}

/** What to call an upload: its one file, its one folder, or the first of several. */
function nameOf(paths) {
  if (paths.length === 1) return paths[0];
  const [first, ...others] = new Set(paths.map((path) => path.split("/")[0]));
  return others.length ? `${first} and ${others.length} more` : `${first} (${count(paths.length, "file")})`;
}

export function uploadedJob(pendingFiles, options, anatomy) {
  const view = new JobView(anatomy);
  const cancelling = new AbortController();
  const cancel = button("Cancel", () => cancelling.abort(), ".quiet");
  const pendingId = `upload ${Math.random()}`;
  view.line.append(cancel);
  view.element.toggleAttribute("data-unsaved", true);

  function onProgress(value, max) {
    Object.assign(view.progress, { max, value });
    cancel.hidden = value === max; // What has all been sent cannot be called back.
    view.say(value === max ? "Waiting for the service to accept it" : "Uploading");
  }

  async function send() {
    const files = await pendingFiles;
    if (!files.length) throw Object.assign(new Error("The folder is empty."), { status: 400 });
    view.name = nameOf(files.map(([path]) => path));
    view.say("Uploading");
    remember([{ id: pendingId, name: view.name, isUploading: true }, ...remembered()]);
    const form = new FormData();
    for (const [path, file] of files) form.append("files", file, path);
    return upload(`v1/jobs${options}`, form, onProgress, cancelling.signal);
  }

  function accepted({ id }) {
    cancel.remove();
    remember([{ id, name: view.name }, ...remembered()]);
    view.follow(id);
  }

  function failed(error) {
    if (cancelling.signal.aborted)
      view.end("", notice("warning", "You stopped the upload.", MAY_HAVE_ARRIVED));
    else if (error.code || error.status < 500)
      view.end("", notice("error", "Nothing was uploaded.", error.message));
    else view.end("", notice("error", "The upload broke off.", error.message, " ", MAY_HAVE_ARRIVED));
  }

  function ended() {
    view.element.removeAttribute("data-unsaved");
    if (!isUnloading) forget(pendingId);
  }

  send().finally(ended).then(accepted, failed);
  return view.element;
}

/** The picture and the downloads are the archive's, so the label on them must be too. */
async function card(answer, anatomy) {
  if (answer.warning_codes.includes("clash")) return detachedCard(answer);
  const held = await call(seriesPath(answer.series_uid, "/subset")).catch(async (error) => {
    if (error.code === "series_not_found") return null;
    return { label: await call(seriesPath(answer.series_uid)) }; // The PACS may be away.
  });
  const label = held?.label;
  const anothers = label?.patient_id && answer.patient_id && label.patient_id !== answer.patient_id;
  if (!label || anothers) return detachedCard(answer);
  const [ours, theirs] = [answer.series.images, label.series.images];
  const text = `This upload had ${count(ours ?? 0, "image")}. The label below is of ${count(theirs ?? 0, "image")}.`;
  const differs =
    ours !== theirs && notice("warning", "The archive holds other images of this series too.", text);
  return [differs, seriesCard(label, anatomy)];
}

function outcome({ state, error, series }) {
  if (state === "cancelled") return notice("warning", "The job was cancelled.");
  if (error) return notice("error", "The job failed.", problemText(error));
  return !series.length && notice("success", "The series of this upload have been deleted."); // Else it had failed.
}

/** Files that could not be read or labelled, unlike those that are merely no scan. */
function unread(files) {
  const title = `${count(files.length, "file")} could not be used.`;
  const list = skipped(files);
  if (list) list.open = true;
  return list && notice("warning", title, "A scan, or a part of one, may be missing below.", list);
}

function skipped(files) {
  const item = ({ file, reason }) => el("li", {}, `${file}: ${plain(reason)}`);
  const list = el("ul", { tabindex: -1 }, files.slice(0, FIRST_SKIPPED).map(item));
  function showAll() {
    fill(list, files.map(item)).focus({ preventScroll: true });
    more.remove();
  }
  const more = el(
    "p",
    {},
    `These are the first ${FIRST_SKIPPED}. `,
    button(`Show all ${files.length}`, showAll),
  );
  const summary = el("summary", {}, `${count(files.length, "file")} skipped`);
  return files.length > 0 && el("details", {}, summary, list, files.length > FIRST_SKIPPED && more);
}
