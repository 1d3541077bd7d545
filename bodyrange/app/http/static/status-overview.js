// @ts-check
// The top of the Status tab: the verdict, and the state of the PACS, scanners, Redis, workers and disk.

import { button, definitions, el, table } from "./dom.js";
import { plain } from "./messages.js";
import { notice } from "./notices.js";
import { count, duration, gigabytes, moment, since } from "./words.js";

/** @type {Record<string, [string, string]>} The title and the remedy, by the code of a problem. */
const PROBLEM_TEXTS = {
  pacs_unreachable: ["The PACS does not answer.", "Check that it is running and that its address is right."],
  redis_unreachable: ["Redis does not answer.", "Start Redis, or check BODYRANGE_REDIS_URL."],
  no_workers: ["No worker is running.", "Start a worker, and look at its log if it stops again."],
  disk_full: ["The disk is full.", "Nothing more is accepted until you free some space."],
  association_rejected: [
    "A scanner was rejected.",
    "Check the AE titles and TLS on the scanner, and its entry in BODYRANGE_DICOM_CALLERS.",
  ],
  instance_refused: [
    "An image was refused.",
    "Remove the cause, and send the series again from the scanner.",
  ],
  certificate_expiring: ["A certificate expires soon.", "Renew it, and restart the service."],
  certificate_expired: ["A certificate has expired.", "Renew it, and restart the service."],
};

/**
 * Returns one verdict on the service's own problems and on those that the sections have found.
 * @param {any} status The response of `GET /v1/status`.
 * @param {import("./status-section.js").StatusSection[]} sections
 */
export function buildVerdict(status, sections) {
  const serviceItems = status.problems.map((/** @type {any} */ { code, severity, subject, message }) => {
    const [title, remedy] = PROBLEM_TEXTS[code] ?? [];
    const detail = code === "pacs_unreachable" ? `${subject}: ${message}` : message;
    return el(`li.${severity}`, {}, el("strong", {}, title), " ", remedy, el("small", {}, detail));
  });
  const sectionItems = sections.flatMap(({ problems, element }) =>
    problems.map((text) => {
      const showSection = () => {
        element.scrollIntoView();
        element.focus({ preventScroll: true });
      };
      return el("li.warning", {}, button(text, showSection, ".link"));
    }),
  );
  const items = [...serviceItems, ...sectionItems];
  const [kind, title] =
    status.verdict === "error"
      ? ["error", "The service is not working properly."]
      : items.length
        ? ["warning", `${count(items.length, "problem needs", "problems need")} attention.`]
        : ["success", "Everything is working."];
  const forwardingNote =
    !status.forwarding && "Forwarding is off: received images are not passed on to a PACS.";
  return el(
    `div.notice.${kind}`,
    {},
    el("h2", {}, title),
    forwardingNote && el("p", {}, forwardingNote),
    items.length > 0 && el("ul", {}, items),
  );
}

/** @param {Error} error Why `GET /v1/status` failed. */
export function buildUnknownVerdict(error) {
  return notice("error", "The service's state is unknown.", error.message);
}

/**
 * @param {string} text
 * @param {boolean} isHealthy
 */
function buildState(text, isHealthy) {
  return el(isHealthy ? "span" : "span.bad", {}, text);
}

/** @param {any} status The response of `GET /v1/status`. */
export function buildOverview(status) {
  return [definitions(listGauges(status), ".gauges"), el("h3", {}, "Scanners"), buildScanners(status)];
}

/** @param {any} status */
function listGauges({ pacs, forwarding, redis, workers, queue, disk, totals }) {
  const busySince = workers.flatMap((/** @type {any} */ worker) => worker.busy_since ?? []).sort();
  const pacsGauges = pacs.map((/** @type {any} */ { url, roles, reachable }) => [
    pacs.length > 1 ? `PACS (${roles.includes("forward") ? "forwarding" : "queries"})` : "PACS",
    buildState(reachable ? "Reachable" : "Unreachable", reachable),
    url,
  ]);
  const { pacs: forwardedCount = 0, ...routedCounts } = totals.forwarded;
  const routed = Object.entries(routedCounts).map(([name, total]) => `${count(total, "image")} to ${name}`);
  return [
    ...(pacs.length ? pacsGauges : [["PACS", "Not set up"]]),
    redis
      ? ["Redis", buildState(redis.reachable ? "Reachable" : "Unreachable", redis.reachable)]
      : ["Redis", "Not used", "Jobs run on threads"],
    [
      "Workers",
      buildState(`${workers.length} running`, workers.length > 0),
      busySince.length ? `${busySince.length} busy, the longest for ${since(busySince[0])}` : "None is busy",
    ],
    [
      "Queue",
      `${queue.waiting} waiting`,
      queue.waiting > 0 && `The longest for ${duration(queue.longest_wait_s)}`,
    ],
    [
      "Disk",
      buildState(`${gigabytes(disk.free_bytes)} free`, disk.free_bytes >= disk.min_free_bytes),
      `Of ${gigabytes(disk.total_bytes)}. Intake stops at ${gigabytes(disk.min_free_bytes)}`,
    ],
    [
      "Received",
      count(totals.received, "image"),
      totals.refused > 0 && `${totals.refused} more were refused`,
    ],
    ["Forwarded", forwarding ? count(forwardedCount, "image") : "Off", routed.join(", ")],
  ];
}

/** @param {any} status */
function buildScanners({ listener, senders, problems }) {
  const ports = [
    listener?.port && `port ${listener.port}`,
    listener?.tls_port && `TLS port ${listener.tls_port}`,
  ];
  const listenerText = listener
    ? `Scanners send to the AE title ${listener.ae_title} on ${ports.filter(Boolean).join(" or ")}.`
    : "The DICOM listener is off, so scanners cannot send by C-STORE.";
  const describeFailures = (/** @type {any} */ event, /** @type {string} */ noun) =>
    event.count > 0 &&
    el(
      "div",
      {},
      `${count(event.count, noun)}, last at ${moment(event.last_at)}. ${plain(event.last_reason)}`,
    );
  const buildRow = (/** @type {any} */ { name, received, refused, rejected }) => {
    const problem = problems.find((/** @type {any} */ { subject }) => subject === name);
    const state = problem?.code === "association_rejected" ? "Rejected" : "Images refused";
    return [
      [name.replace(/^dicom:/, ""), " ", el("small", {}, received.last_address ?? rejected.last_address)],
      buildState(problem ? state : received.count ? "Accepted" : "Nothing received yet", !problem),
      received.count > 0 && `${count(received.count, "image")}, last at ${moment(received.last_at)}`,
      [describeFailures(rejected, "rejected association"), describeFailures(refused, "refused image")],
    ];
  };
  return [
    el("p.dim", {}, listenerText, !senders.length && " Nothing has been received yet."),
    senders.length > 0 && table(["Sender", "State", "Received", "Failures"], senders.map(buildRow)),
  ];
}
