// @ts-check
// One section of the Status tab. It loads, fails and pages independently of the others.

import { call } from "./api.js";
import { button, el, fill } from "./dom.js";
import { seriesLinks } from "./identity.js";
import { attempt, confirmed, notice, noticeBoard, post } from "./notices.js";

const PAGE_SIZE = 10;
const NOTICE_TTL_MS = 10_000;

/**
 * @typedef {object} Action
 * @property {string} verb The button's caption.
 * @property {string} path
 * @property {string} [method] The default is POST.
 * @property {string} done The notice after it has succeeded.
 * @property {any[]} [question] The title and the paragraphs of a confirmation.
 * @property {() => Promise<boolean>} [run] Replaces the request. Resolves to false if the user cancelled.
 *
 * @typedef {object} SectionTools
 * @property {(path: string) => Promise<any>} fetchJson
 * @property {(path: string, field: string, paging?: "offset" | "cursor") => Promise<ListPage>} fetchPage
 * @property {(uid: string) => HTMLElement} linkSeries
 * @property {(action: Action) => HTMLElement} buildAction
 * @property {(caption: string, key: string) => {isOpen: boolean, control: HTMLElement}} buildToggle
 * @property {(text: string) => void} reportProblem Adds a line to the verdict.
 *
 * @typedef {{reply: any, rows: any[], controls: HTMLElement}} ListPage
 */

export class StatusSection {
  /** @type {string[]} What the latest load found to need attention. */
  problems = [];
  #body = el("div.stack");
  #board = noticeBoard();
  #linkSeries = seriesLinks();
  /** @type {Map<string, string[]>} By list, the paging parameters of each page after the first. */
  #pageStacks = new Map();
  /** @type {Set<string>} */
  #openKeys = new Set();
  #loadCount = 0;
  #noticeExpiresAt = 0;
  #view;
  #onLoad;

  /**
   * @param {string} title
   * @param {(tools: SectionTools) => Promise<any>} view Resolves to the section's content.
   * @param {() => void} onLoad
   */
  constructor(title, view, onLoad) {
    this.title = title;
    this.#view = view;
    this.#onLoad = onLoad;
    const attributes = { tabindex: -1, "aria-label": title };
    this.element = el("section.card", attributes, el("h2", {}, title), this.#board, this.#body);
  }

  /** Reloads the content. A periodic load leaves it in place during a click or a text selection. */
  async load({ isPeriodic = false, quiet = true } = {}) {
    const loadIndex = ++this.#loadCount;
    /** @type {string[]} */
    const problems = [];
    const content = await this.#view(this.#buildTools(quiet, problems)).catch((error) => {
      if ([401, 403].includes(error.status)) return this.#buildTokenPrompt(error);
      problems.push(`The section “${this.title}” cannot be loaded.`);
      return notice("error", "This cannot be shown.", error.message);
    });
    if (loadIndex !== this.#loadCount) return;
    this.problems = problems;
    this.#onLoad();
    if (Date.now() > this.#noticeExpiresAt) fill(this.#board);
    const selection = getSelection();
    const hasSelection = selection && !selection.isCollapsed && this.#body.contains(selection.anchorNode);
    if (!(isPeriodic && (hasSelection || this.#body.matches(":active")))) this.#replaceContent(content);
  }

  /**
   * Replaces the content, and moves the focus to the same control in the new content, if it has one.
   * @param {any} content
   */
  #replaceContent(content) {
    const getKey = (/** @type {Element} */ control) =>
      control.getAttribute("data-key") ?? control.getAttribute("href");
    const focused = this.#body.contains(document.activeElement) && document.activeElement;
    fill(this.#body, content);
    if (!focused) return;
    const controls = [...this.#body.querySelectorAll("[data-key], a")];
    const successor = controls.find((control) => getKey(control) === getKey(focused));
    (successor ?? this.element).focus({ preventScroll: true });
  }

  /** @param {Error} error */
  #buildTokenPrompt(error) {
    const retry = buildKeyedButton("Give a token", "token", () => this.load({ quiet: false }));
    return el("div.row.title", {}, el("p.dim", {}, error.message), retry);
  }

  /**
   * @param {boolean} quiet
   * @param {string[]} problems
   * @returns {SectionTools}
   */
  #buildTools(quiet, problems) {
    return {
      fetchJson: (path) => call(path, { quiet }),
      fetchPage: (path, field, paging = "offset") => this.#fetchPage(path, field, paging, quiet),
      linkSeries: this.#linkSeries,
      buildAction: (action) => this.#buildAction(action),
      buildToggle: (caption, key) => this.#buildToggle(caption, key),
      reportProblem: (text) => problems.push(text),
    };
  }

  /**
   * Fetches the current page of the list `field` in the response to `path`.
   * @param {string} path
   * @param {string} field
   * @param {"offset" | "cursor"} paging
   * @param {boolean} quiet
   * @returns {Promise<ListPage>}
   */
  async #fetchPage(path, field, paging, quiet) {
    const key = `${path} ${field}`;
    const stack = this.#pageStacks.get(key) ?? [];
    this.#pageStacks.set(key, stack);
    const limit = paging === "offset" ? PAGE_SIZE + 1 : PAGE_SIZE; // One more row shows that a page follows.
    const separator = path.includes("?") ? "&" : "?";
    const reply = await call(`${path}${separator}limit=${limit}${stack.at(-1) ?? ""}`, { quiet });
    if (!reply[field].length && stack.pop()) return this.#fetchPage(path, field, paging, quiet);
    const next =
      paging === "offset"
        ? reply[field].length > PAGE_SIZE && `&offset=${(stack.length + 1) * PAGE_SIZE}`
        : reply.next && `&before=${new URL(reply.next).searchParams.get("before")}`;
    const buildLink = (/** @type {string} */ caption, /** @type {string[]} */ newStack) =>
      buildKeyedButton(caption, `${caption} ${key}`, () => {
        this.#pageStacks.set(key, newStack);
        this.load();
      });
    const controls = el(
      "div.row.pager",
      {},
      stack.length > 0 && buildLink("Previous page", stack.slice(0, -1)),
      (stack.length > 0 || next) && el("span.dim", {}, `Page ${stack.length + 1}`),
      next && buildLink("Next page", [...stack, next]),
    );
    return { reply, rows: reply[field].slice(0, PAGE_SIZE), controls };
  }

  /** @param {Action} action */
  #buildAction({ verb, path, method = "POST", done, question, run }) {
    const sendRequest = async () => {
      if (question && !(await confirmed(question[0], verb, question.slice(1)))) return false;
      await call(path, { method });
      return true;
    };
    const onClick = attempt(this.#board, "That was not done.", async () => {
      const isDone = await (run ?? sendRequest)().finally(() => {
        this.#noticeExpiresAt = Date.now() + NOTICE_TTL_MS;
      });
      if (!isDone) return;
      await this.load();
      post(this.#board, notice("success", done));
    });
    return buildKeyedButton(verb, `${method} ${path}`, onClick, question || run ? ".danger" : "");
  }

  /**
   * @param {string} caption
   * @param {string} key
   */
  #buildToggle(caption, key) {
    const isOpen = this.#openKeys.has(key);
    const control = buildKeyedButton(caption, key, () => {
      if (!this.#openKeys.delete(key)) this.#openKeys.add(key);
      this.load();
    });
    control.ariaExpanded = String(isOpen);
    return { isOpen, control };
  }
}

/**
 * Returns a button whose `key` identifies it across reloads.
 * @param {string} caption
 * @param {string} key
 * @param {(event: Event) => void} onClick
 */
function buildKeyedButton(caption, key, onClick, kind = "") {
  const control = button(caption, onClick, kind);
  control.dataset.key = key;
  return control;
}
