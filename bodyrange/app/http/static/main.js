// Shows the screen that the address names: #label, #archive?…, #series?uid=…, #compare?uid=…,
// #statistics?…, #bank or #status.

import { call } from "./api.js";
import { archivePage, lastSearch } from "./archive.js";
import { bankPage } from "./bank.js";
import { comparePage } from "./compare.js";
import { button, el, fill } from "./dom.js";
import { confirmDiscard, notice } from "./notices.js";
import { seriesPage } from "./series.js";
import { initializeSession } from "./session.js";
import { buildStatisticsPage } from "./statistics.js";
import { statusPage } from "./status.js";
import { askForToken } from "./token.js";
import { uploadPage } from "./upload.js";

const main = document.querySelector("main");
const PAGES = new Map(
  Object.entries({
    archive: archivePage,
    series: seriesPage,
    compare: comparePage,
    statistics: buildStatisticsPage,
    bank: bankPage,
    status: statusPage,
  }),
);
let anatomy = null;
let uploads = null; // Kept, so that jobs go on while another screen is shown.
let latest = 0;
let searchLeft = null; // The search that was last left, and how far down it was scrolled.

async function build(name, query) {
  anatomy ??= await call("v1/anatomy");
  uploads ??= uploadPage(anatomy);
  return PAGES.get(name)?.(anatomy, new URLSearchParams(query)) ?? uploads;
}

function failure(error) {
  const again = el(
    "div.row",
    {},
    button("Try again", show),
    el("a.button", { href: lastSearch() }, "Go to the archive"),
  );
  return el("div.stack", {}, notice("error", "This cannot be shown.", error.message), again);
}

/** A card that has been out of sight may show a label that has since changed. */
function refreshCards() {
  for (const card of main.querySelectorAll(".card")) card.dispatchEvent(new Event("refresh"));
}

/** Whether the user keeps an unsaved correction instead of leaving. The Label tab keeps its own while hidden. */
async function keepsUnsavedWork() {
  return !uploads?.isConnected && main.querySelector("[data-unsaved]") && !(await confirmDiscard());
}

function showTitle(page) {
  const heading = page === uploads ? "Label" : page.querySelector("h1, h2")?.textContent;
  document.title = [page.dataset.title ?? heading, "bodyrange"].filter(Boolean).join(" · ");
}

async function show(event) {
  if (event?.oldURL && (await keepsUnsavedWork())) return history.pushState(null, "", event.oldURL);
  const [, name, query] = location.hash.match(/^#?([^?]*)\??(.*)/);
  const turn = ++latest;
  if (main.querySelector(".results")) searchLeft = { hash: lastSearch(), top: scrollY };
  main.ariaBusy = true;
  const page = await build(name, query).catch(failure);
  if (turn !== latest) return;
  const focused = main.contains(document.activeElement) && document.activeElement.id;
  fill(main, page).ariaBusy = null;
  showTitle(page);
  if (page === uploads) refreshCards();
  for (const link of document.querySelectorAll(".top nav a")) {
    if (link.hash.startsWith("#archive")) link.href = lastSearch();
    link.ariaCurrent = link.hash.split("?")[0] === `#${name || "label"}` ? "page" : null;
  }
  if (event) ((focused && document.getElementById(focused)) || main).focus({ preventScroll: true });
  scrollTo(0, location.hash === searchLeft?.hash ? searchLeft.top : 0);
}

await initializeSession();
addEventListener("hashchange", show);
addEventListener("focus", refreshCards);
addEventListener("beforeunload", (event) => {
  const isSignedOut = !main.isConnected;
  if (!isSignedOut && [main, uploads].some((root) => root?.querySelector("[data-unsaved]")))
    event.preventDefault();
});
document.querySelector("#token-button").addEventListener("click", async () => {
  const given = await askForToken(
    "Correcting needs the correct scope. Deleting and changing the bank need the admin scope.",
  );
  if (given && !main.querySelector(".correcting")) show();
});
show();
