// The Label tab: drop a folder or a zip.

import { button, el } from "./dom.js";
import { rememberedJobs, uploadedJob } from "./job.js";

export function uploadPage(anatomy) {
  const jobs = el("div.jobs", {}, rememberedJobs(anatomy));
  const wrists = el("input", { type: "checkbox" });
  const isMr = el("input", { type: "checkbox" });

  function start(files) {
    const options = [wrists.checked && "wrists=true", isMr.checked && "modality=MR"]
      .filter(Boolean)
      .join("&");
    jobs.prepend(uploadedJob(files, options && `?${options}`, anatomy));
    scrollTo(0, 0);
  }

  function picker(text, attributes, kind) {
    const input = el("input", { type: "file", hidden: true, ...attributes });
    input.addEventListener("change", () => {
      const files = [...input.files].map((file) => [file.webkitRelativePath || file.name, file]);
      input.value = "";
      if (files.length) start(files);
    });
    return [input, button(text, () => input.click(), kind)];
  }

  const zone = el(
    "section.drop",
    {},
    el(
      "div",
      {},
      el("h1", {}, "Drop a CT or MR folder or zip here"),
      el("p.dim", {}, "DICOM, NIfTI, NRRD or MetaImage, any number of series."),
    ),
    el(
      "div.row",
      {},
      picker("Choose a folder", { webkitdirectory: true }, ".primary"),
      picker("Choose files", { multiple: true }),
      el("label.check", {}, wrists, "Also find wrists"),
      el("label.check", { title: "DICOM states its own modality" }, isMr, "Volume files are MR"),
    ),
  );

  // The whole window takes a drop: one that missed the zone would make the browser leave the page.
  document.addEventListener("dragover", (event) => {
    event.preventDefault();
    zone.classList.add("over");
  });
  document.addEventListener("dragleave", () => zone.classList.remove("over"));
  document.addEventListener("drop", (event) => {
    event.preventDefault();
    zone.classList.remove("over");
    const items = [...event.dataTransfer.items].filter((item) => item.kind === "file");
    if (!items.length) return;
    location.hash = "label";
    start(Promise.all(items.map(dropped)).then((lists) => lists.flat()));
  });
  return el("div.upload", {}, zone, jobs);
}

/** [path, file] for a dropped file, or for all that lies under a dropped folder. */
function dropped(item) {
  const entry = item.webkitGetAsEntry();
  return entry ? filesUnder(entry) : [[item.getAsFile().name, item.getAsFile()]];
}

async function filesUnder(entry) {
  if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise((...ends) => entry.file(...ends))]];
  const reader = entry.createReader();
  const entries = [];
  for (let batch; (batch = await new Promise((...ends) => reader.readEntries(...ends))).length;) {
    entries.push(...batch); // A reader gives 100 at a time.
  }
  return (await Promise.all(entries.map(filesUnder))).flat();
}
