// A body outline with the scanned range, and the chosen part, marked on it. For a label that `isPlaced`.

import { levelsOf } from "./levels.js";
import { coordinates } from "./words.js";

export function outline(label) {
  const element = document.querySelector("#outline").content.firstElementChild.cloneNode(true);
  const half = element.querySelector(".half");
  half.after(half.cloneNode(true));
  half.setAttribute("transform", "scale(-1 1)");

  function mark(selector, range) {
    const ends = range ? [range.bottom, range.top].map(levelsOf(label).coordinate) : [];
    const band = element.querySelector(selector);
    band.setAttribute("y", range ? -100 * Math.max(...ends) : 0);
    band.setAttribute("height", range ? Math.max(1, 100 * Math.abs(ends[1] - ends[0])) : 0);
  }

  element.ariaLabel = `Body outline. Body coordinates scanned: ${coordinates(label)}`;
  mark(".scanned", label.z_mm);
  return {
    element,
    choose(name, range) {
      mark(".chosen", range);
      for (const organ of element.querySelectorAll("[data-part]")) {
        organ.classList.toggle("lit", organ.dataset.part === name);
      }
    },
  };
}
