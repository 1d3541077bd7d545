// A series' coronal and sagittal view, side by side, and the boxes and vertebrae that lie on them.

import { request, seriesPath } from "./api.js";
import { clamp, el, fill } from "./dom.js";
import { levelsOf } from "./levels.js";

/** Resolves to the picture, once it can be shown, and its views' edges. An <img> cannot send the token. */
export async function loadPicture(label) {
  const response = await request(seriesPath(label.series_uid, "/preview.png?plain=true"), { quiet: true });
  const image = el("img", { alt: "Coronal and sagittal view", draggable: "false" });
  image.src = URL.createObjectURL(await response.blob());
  await image.decode().finally(() => URL.revokeObjectURL(image.src));
  const [x0, x1, y0, y1] = response.headers.get("View-Edges-Mm").split(",").map(Number);
  const width_mm = x1 - x0 + (y1 - y0);
  const views = {
    x: (x) => (clamp(x, x0, x1) - x0) / width_mm,
    y: (y) => (x1 - x0 + clamp(y, y0, y1) - y0) / width_mm,
  };
  return { image, views, width_mm };
}

/** The frame takes overlays that are placed by `levelsOf`. `loaded` resolves to null if there is no picture. */
export function picture(label) {
  const waiting = el("p.waiting", {}, "Loading the picture…");
  const frame = el("div.frame.loading", {}, waiting);
  const loaded = loadPicture(label).then(
    (found) => {
      waiting.replaceWith(found.image, marks(label, found.views));
      frame.classList.remove("loading");
      return found;
    },
    (error) => {
      const hasNone = error.code === "preview_not_found"; // Such as PET, whose parts can still be marked.
      fill(waiting, hasNone ? "This kind of series has no picture." : `No picture. ${error.message}`);
      frame.classList.toggle("loading", !hasNone);
    },
  );
  return { frame, loaded };
}

function across(element, ...shares) {
  element.style.setProperty("--left", `${100 * Math.min(...shares)}%`);
  element.style.setProperty("--right", `${100 * Math.max(...shares)}%`);
  return element;
}

function marks(label, views) {
  const { place } = levelsOf(label);
  const boxes = Object.entries(label.parts).flatMap(([name, { box_mm: box }]) =>
    (box ? ["x", "y"] : []).map((axis) =>
      across(
        place(
          el("div.box", { "data-part": name }, axis === "x" && el("span", {}, name.replace("_", ", "))),
          ...box.z,
        ),
        ...box[axis].map(views[axis]),
      ),
    ),
  );
  const doubt = label.numbering === "unsure" ? "?" : "";
  const vertebrae = Object.entries(label.vertebrae).flatMap(([name, [x, y, z]]) => [
    across(place(el("div.vertebra", { "data-part": name }), z), views.x(x)),
    across(place(el("div.vertebra", { "data-part": name }, el("span", {}, name + doubt)), z), views.y(y)),
  ]);
  const layer = el("div.marks", { "aria-hidden": "true" }, boxes, vertebrae);
  new ResizeObserver(() => thinOut(layer.querySelectorAll(".vertebra span"))).observe(layer);
  return layer;
}

/** Hides each name that would cover the one before. */
function thinOut(names) {
  let last = -Infinity;
  for (const name of names) {
    const { top, height } = name.getBoundingClientRect();
    const covers = Math.abs(top - last) < height;
    name.classList.toggle("crowded", covers);
    if (!covers) last = top;
  }
}
