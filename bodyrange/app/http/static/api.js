// Calls to the service, with the token. URLs are relative, so the page also works under a proxy's prefix.

import { el } from "./dom.js";
import { problemText } from "./messages.js";
import { credentials, mendedByToken } from "./token.js";

const UNREACHABLE = "The service did not answer. Check that it is running, and try again.";

/** An error with the service's code and status. With no status, nothing answered. */
function failure(status, problem) {
  const message = problem?.detail ? problemText(problem) : `The service answered with status ${status}.`;
  return Object.assign(new Error(message), { status, code: problem?.code });
}

function unreachable() {
  throw new Error(UNREACHABLE);
}

/** Repeats `action` for as long as it fails for want of a token and the user gives another. */
async function withToken(action) {
  for (;;) {
    try {
      return await action();
    } catch (error) {
      if (!(await mendedByToken(error))) throw error;
    }
  }
}

/** `version` is the ETag that a change rests on. What is done unasked is `quiet`: it asks for no token. */
export function request(path, { method = "GET", body, version, quiet } = {}) {
  async function send() {
    const headers = credentials();
    if (body) headers["Content-Type"] = "application/json";
    if (version) headers["If-Match"] = version;
    const response = await fetch(path, { method, headers, body: JSON.stringify(body) }).catch(unreachable);
    if (!response.ok) throw failure(response.status, await response.json().catch(() => null));
    return response;
  }
  return quiet ? send() : withToken(send);
}

export async function call(path, options) {
  const response = await request(path, options);
  return response.status === 204 ? null : response.json().catch(unreachable);
}

export const seriesPath = (uid, rest = "") => `v1/series/${encodeURIComponent(uid)}${rest}`;

export async function download(path, name) {
  const href = URL.createObjectURL(await (await request(path)).blob().catch(unreachable));
  el("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Posts a form and resolves to the reply. Only XMLHttpRequest reports how much has been sent. */
export function upload(path, form, onProgress, signal) {
  const send = (resolve, reject) => {
    const xhr = new XMLHttpRequest();
    xhr.open("POST", path);
    xhr.responseType = "json";
    for (const header of Object.entries(credentials())) xhr.setRequestHeader(...header);
    xhr.upload.onprogress = (event) => onProgress(event.loaded, event.total);
    xhr.onload = () => (xhr.status < 300 ? resolve(xhr.response) : reject(failure(xhr.status, xhr.response)));
    xhr.onerror = () => reject(new Error(UNREACHABLE));
    xhr.onabort = () => reject(signal.reason);
    signal.throwIfAborted();
    signal.addEventListener("abort", () => xhr.abort());
    xhr.send(form);
  };
  return withToken(async () => {
    // A browser sends the whole body before it reads a refusal, so the scope is checked first.
    const { scopes } = await call("v1/me", { quiet: true });
    if (!scopes.includes("write"))
      throw failure(403, { code: "forbidden", detail: "This needs a token with the write scope." });
    return new Promise(send);
  });
}
