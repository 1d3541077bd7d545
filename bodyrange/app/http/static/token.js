// The API token, kept for this tab. A new one replaces the old only once the service has accepted it.

import { TOKEN_KEY as KEY, showUser } from "./session.js";

const REFUSALS = {
  401: "That token was not accepted.",
  403: "That token may not read, which this page needs.",
};
let asking = null;

const bearer = (token) => (token ? { Authorization: `Bearer ${token}` } : {});
export const credentials = () => bearer(sessionStorage.getItem(KEY));

/** Why the token cannot be used, if so. */
async function refusal(token) {
  if (!/^[!-~]+$/.test(token)) return REFUSALS[401];
  const response = await fetch("v1/anatomy", { headers: bearer(token) }).catch(() => null);
  return response?.ok ? null : (REFUSALS[response?.status] ?? "The service did not answer. Try again.");
}

/** Resolves to whether the user gave a good token. Calls that need one at the same time share the dialog. */
export function askForToken(reason) {
  asking ??= new Promise((resolve) => {
    const dialog = document.querySelector("#token-dialog");
    const form = dialog.querySelector("form");
    const fault = dialog.querySelector("#token-fault");
    dialog.querySelector("#token-reason").textContent = reason;
    dialog.querySelector("#token-cancel").onclick = () => dialog.close();
    dialog.returnValue = fault.textContent = "";
    form.onsubmit = async (event) => {
      event.preventDefault();
      const token = form.token.value.trim();
      const why = await refusal(token);
      if (why) {
        fault.textContent = sessionStorage.getItem(KEY) ? `${why} The earlier one stays in use.` : why;
        form.token.select();
      } else if (dialog.open) {
        sessionStorage.setItem(KEY, token);
        showUser();
        dialog.close("accepted");
      }
    };
    dialog.onclose = () => {
      form.reset();
      asking = null;
      resolve(dialog.returnValue === "accepted");
    };
    dialog.showModal();
  });
  return asking;
}

/** Asks for a token if the failure is for want of one. Resolves to whether the call should be repeated. */
export async function mendedByToken(error) {
  if (error.code === "forbidden") return askForToken(error.message);
  if (error.code !== "unauthorized") return false;
  const revoked = sessionStorage.getItem(KEY) !== null;
  return askForToken(revoked ? "Your token is no longer accepted." : "This service needs a token.");
}
