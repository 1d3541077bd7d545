// Labels in the words that a reader uses.

import { el } from "./dom.js";

const TERMS = {
  HEADNECK: "Head and neck",
  NECKCHEST: "Neck and chest",
  NECKCHESTABDOMEN: "Neck, chest and abdomen",
  NECKCHESTABDPELV: "Neck to pelvis",
  CHESTABDOMEN: "Chest and abdomen",
  CHESTABDPELVIS: "Chest, abdomen and pelvis",
  ABDOMENPELVIS: "Abdomen and pelvis",
  WHOLEBODY: "Whole body",
  LOWERLIMB: "Lower limb",
  UPPERLIMB: "Upper limb",
  LOWERLEG: "Lower leg",
  CSPINE: "Cervical spine",
  TSPINE: "Thoracic spine",
  LSPINE: "Lumbar spine",
  CTSPINE: "Cervical and thoracic spine",
  TLSPINE: "Thoracic and lumbar spine",
};
const MODALITIES = { PT: "PET" };
const LANDMARKS = { l5_s1: "L5/S1", t12_l1: "T12/L1", dens_top: "Dens tip", lung_top: "Lung apex" };
export const PHASES = {
  none: "No contrast",
  arterial: "Arterial phase",
  venous: "Venous phase",
  late: "Late phase",
};

/** Where each landmark lies, as the shipped bank has it. A site must set them alike. */
export const LEVELS = {
  vertex: "the highest point of the skull.",
  brain_top: "the highest slice with brain.",
  brain_bottom: "the lowest slice with brain.",
  thyroid_top: "the upper pole of the higher lobe.",
  thyroid_bottom: "the lower pole of the lower lobe.",
  spleen_top: "the dome of the spleen.",
  spleen_bottom: "the spleen's lower tip.",
  pancreas_top: "the highest slice with pancreas, often its tail.",
  pancreas_bottom: "the lowest slice with pancreas, often the uncinate process.",
  bladder_top: "the dome of the bladder.",
  bladder_bottom: "the bladder's neck.",
  eyes: "the middle of the globes.",
  dens_top: "the tip of the odontoid process.",
  hyoid: "the middle of the hyoid's body.",
  lung_top: "the apex of the higher lung.",
  clavicle: "the middle of the clavicles' medial heads.",
  aortic_arch_top: "where the arch ends above.",
  carina: "the level at which the trachea has just become two bronchi.",
  heart_top: "the underside of the right pulmonary artery, in the midline.",
  liver_top: "the dome of the liver.",
  heart_bottom: "where the ventricles end below.",
  lung_bottom: "the deepest recess of either lung.",
  kidney_top: "the upper pole of the higher kidney.",
  t12_l1: "the middle of the disc.",
  liver_bottom: "the liver's lower tip.",
  kidney_bottom: "the lower pole of the lower kidney.",
  iliac_crest_top: "midway between the tops of the two crests.",
  l5_s1: "the middle of the disc.",
  femoral_head_top: "midway between the tops of the two heads.",
  symphysis_top: "the upper edge of the pubic symphysis.",
  ischium_bottom: "where the ischial tuberosities end below.",
  knee: "the joint space.",
  ankle: "the dome of the talus.",
};

export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1).toLowerCase();
export const landmarkName = (name) => LANDMARKS[name] ?? capital(name.replaceAll("_", " "));
export const number = (value, digits = 0) =>
  value
    .toFixed(digits)
    .replace(/^-(?=[0.]*$)/, "")
    .replace("-", "−");
export const mm = (value) => `${number(value)}\u00a0mm`;
export const count = (n, one, many = `${one}s`) => `${n.toLocaleString("en")} ${n === 1 ? one : many}`;

/** A part as it stands in a sentence: "the heart", "L3" or "the centre of L3". */
export function partName(name) {
  if (name.endsWith(".centre")) return `the centre of ${name.split(".")[0]}`;
  return /^[a-z]/.test(name) ? `the ${name}` : name.replace("..", " to ");
}

/** And on its own: "Heart", "L3" or "Centre of L3". */
export const partTitle = (name) => sentence(partName(name).replace(/^the /, "")).slice(0, -1);

export const moment = (text) => new Date(text).toLocaleString("sv"); // Swedish writes ISO dates.

export function duration(seconds) {
  if (seconds < 90) return `${number(seconds)}\u00a0s`;
  if (seconds < 5400) return `${number(seconds / 60)}\u00a0min`;
  return seconds < 172800 ? `${number(seconds / 3600)}\u00a0h` : `${number(seconds / 86400)}\u00a0days`;
}

export const since = (text) => duration(Math.max(0, Date.now() - new Date(text)) / 1000);
export const gigabytes = (bytes) => `${number(bytes / 1e9, 1)}\u00a0GB`;

export function title(label) {
  const { found } = label.body_part;
  if (label.status === "unsupported") return "Not labelled";
  if (!found) return "No part recognised";
  const name = TERMS[found] ?? capital(found);
  return label.status === "uncertain" ? `Perhaps ${name.toLowerCase()}` : name;
}

export function badges(label) {
  return el(
    "span.badges",
    {},
    el(`span.badge.${label.status}`, {}, capital(label.status)),
    ![null, "CT"].includes(label.series.modality) &&
      el("span.badge", {}, MODALITIES[label.series.modality] ?? label.series.modality),
    label.contrast && el("span.badge", {}, PHASES[label.contrast]),
    label.corrected && el("span.badge.corrected", {}, "Corrected"),
    label.body_part.agrees === false && el("span.badge.uncertain", {}, "Tag disagrees"),
  );
}

export const coordinates = ({ body_coordinates: ends }) =>
  ends ? `${number(ends.bottom, 2)} to ${number(ends.top, 2)}` : "unknown";

export function tagVerdict({ stated, agrees, in_view }) {
  if (!stated) return "empty";
  if (agrees === null) return `${stated} (not checked)`;
  if (agrees) return `${stated} (in view)`;
  return `${stated} (${in_view ? "only a little of it is in view" : "not in view"})`;
}

export const sentence = (text) =>
  text ? `${text[0].toUpperCase()}${text.slice(1).replace(/(?<![.?!])$/, ".")}` : "";

export const EXPLANATIONS = {
  uncertain: [
    "This is only a best guess.",
    "The guess is not written into tags or used to leave slices out. If you recognise the level, correct the landmarks.",
  ],
  unsupported: ["This series cannot be labelled."],
};
