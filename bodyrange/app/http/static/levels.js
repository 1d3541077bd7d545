// Where a patient z lies in a label's picture, and in the body.

import { clamp } from "./dom.js";

/** Linear between [x, y] knots, and level beyond them. */
export function interpolate(knots, x) {
  const sorted = knots.toSorted((a, b) => a[0] - b[0]);
  const next = sorted.findIndex(([knot]) => knot >= x);
  if (next <= 0) return sorted.at(next)[1];
  const [[x0, y0], [x1, y1]] = [sorted[next - 1], sorted[next]];
  return y0 + ((y1 - y0) * (x - x0)) / (x1 - x0);
}

/** Whether its level in the body is known. An arm has none, and a best guess may be anywhere. */
export const isPlaced = (label) => label.status === "located" && label.mapping !== null;

export function levelsOf(label) {
  const { bottom, top } = label.z_mm;
  const swapped = label.body_coordinates?.bottom > label.body_coordinates?.top;
  const [first, last] = swapped ? [bottom, top] : [top, bottom]; // The picture has the head up.
  const mapping = isPlaced(label) ? label.mapping : [];
  const inScan = (z) => clamp(z, bottom, top);
  const share = (z) => (first === last ? 0.5 : (z - first) / (last - first));
  return {
    headwards: swapped ? -1 : 1,
    inScan,
    share,
    zAt: (shareDown) => inScan(first + shareDown * (last - first)),
    coordinate: (z) => interpolate(mapping, z),

    /** Puts an element at a z of the picture, or over a range of them, as `--from` and `--to`. */
    place(element, ...zs) {
      const shares = zs.map((z) => share(inScan(z)));
      element.style.setProperty("--from", `${100 * Math.min(...shares)}%`);
      element.style.setProperty("--to", `${100 * Math.max(...shares)}%`);
      return element;
    },

    /** [body coordinate, z] at round coordinates. */
    ticks() {
      const inverse = mapping.map(([z, coordinate]) => [coordinate, z]);
      const coordinates = inverse.map(([coordinate]) => coordinate);
      const [low, high] = [Math.min(...coordinates), Math.max(...coordinates)];
      const perUnit = high - low > 1.6 ? 5 : 10;
      const ticks = [];
      for (let step = Math.ceil(low * perUnit); step <= high * perUnit; step++) {
        ticks.push([step / perUnit, interpolate(inverse, step / perUnit)]);
      }
      return ticks;
    },
  };
}
