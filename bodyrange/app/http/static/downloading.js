// The download of a series or of its chosen part. The service says what it would hold, so the words are true.

import { call, download, seriesPath } from "./api.js";
import { button, el, fill } from "./dom.js";
import { plain } from "./messages.js";
import { attempt, notice, noticeBoard } from "./notices.js";
import { count, mm, number, partName } from "./words.js";

/**
 * `onRange` gets the chosen part's range. `isCurrent` gets the label that a download would go by, and says
 * whether that is still the one on the screen.
 */
export function downloading(label, onRange, isCurrent) {
  const uid = label.series_uid;
  const board = noticeBoard();
  const text = el("p.dim");
  const place = el("div");
  const part = (name) => (name ? `?${new URLSearchParams({ part: name })}` : "");
  const ask = (name, options) => call(seriesPath(uid, `/subset${part(name)}`), options);
  let whole = null;
  let latest = 0;

  function offer(name, subset, total) {
    const narrower = subset.instances < total;
    const save = attempt(board, "The download failed.", async () => {
      if (!isCurrent((await ask(name)).label)) return;
      await download(seriesPath(uid, `/dicom${part(name)}`), `${uid}${narrower ? `-${name}` : ""}.zip`);
    });
    const only = subset.warning && /^[CTLS]\d/.test(name) ? "with its neighbours" : "only";
    const caption = narrower ? `Download ${partName(name)} ${only}` : "Download all slices";
    fill(place, subset.instances > 0 && button(caption, save, ".primary"));
  }

  function describe(name, { z_mm, instances, warning }, total) {
    const range = z_mm && (z_mm.bottom === z_mm.top ? `z ${mm(z_mm.top)}.` : rangeText(z_mm));
    const hint = Object.keys(label.parts).length > 0 && "Choose a part to see its range.";
    let amount = instances < total ? `${instances} of ${count(total, "file")}.` : null;
    if (!total) amount = "No images of this series are kept, so there is nothing to download.";
    else if (name && label.series.plane !== "axial") amount = `Every ${label.series.plane} image shows it.`;
    fill(text, [name ? range : hint, amount, name && plain(warning)].filter(Boolean).join(" "));
  }

  async function choose(name) {
    const turn = ++latest;
    fill(place);
    fill(text);
    try {
      whole ??= await ask(null, { quiet: !name });
      const subset = name ? await ask(name) : whole;
      if (turn !== latest || !isCurrent(subset.label)) return;
      onRange(subset.z_mm);
      describe(name, subset, whole.instances);
      offer(name, subset, whole.instances);
      fill(board);
    } catch (error) {
      const again = button("Try again", () => choose(name));
      if (turn === latest)
        fill(board, notice("warning", "No download can be offered.", error.message), again);
    }
  }

  return { element: el("div.chosen-part", {}, text, place, board), choose };
}

const rangeText = ({ bottom, top }) => `z ${number(bottom)} to ${mm(top)}, margin included.`;
