// @ts-check
// Sign-in by OpenID Connect (authorization code with PKCE), sign-out, and the signed-in user's name.
// The service redeems the code, so the page connects to no other origin and holds no client secret.

export const TOKEN_KEY = "bodyrange-token";
const PENDING_KEY = "bodyrange-sign-in";
const LOGOUT_URL_KEY = "bodyrange-logout-url";
const REDIRECT_URI = location.origin + location.pathname;

/**
 * @typedef {object} Provider
 * @property {string | null} authorization_endpoint
 * @property {string | null} end_session_endpoint
 * @property {string} client_id
 * @property {string} scope
 * @typedef {{state: string, verifier: string, hash: string, provider: Provider}} PendingSignIn
 */

/** @param {string} id */
function getElement(id) {
  const element = document.getElementById(id);
  if (!element) throw new Error(`The page has no element #${id}.`);
  return element;
}

/**
 * Resolves to the JSON response, or rejects with the `detail` of the service's problem document.
 * @param {string} path
 * @param {RequestInit} [options]
 */
async function fetchJson(path, options) {
  const response = await fetch(path, options);
  const body = await response.json();
  if (!response.ok) throw new Error(body.detail);
  return body;
}

/** @param {Uint8Array} bytes */
function encodeBase64Url(bytes) {
  return btoa(String.fromCharCode(...bytes))
    .replaceAll("+", "-")
    .replaceAll("/", "_")
    .replaceAll("=", "");
}

function generateSecret() {
  return encodeBase64Url(crypto.getRandomValues(new Uint8Array(32)));
}

/**
 * Returns `endpoint`, which may have a query of its own, with `parameters` added.
 * @param {string} endpoint
 * @param {Record<string, string>} parameters
 */
function buildUrl(endpoint, parameters) {
  const url = new URL(endpoint);
  for (const [name, value] of Object.entries(parameters)) url.searchParams.set(name, value);
  return url.href;
}

/** Navigates to the provider, which redirects back to the page with a code. */
async function startSignIn() {
  if (!isSecureContext) throw new Error("The page must be served over HTTPS.");
  /** @type {{provider: Provider}} */
  const { provider } = await fetchJson("v1/sign-in");
  if (!provider.authorization_endpoint) throw new Error("The provider has no authorization endpoint.");
  /** @type {PendingSignIn} */
  const pending = { state: generateSecret(), verifier: generateSecret(), hash: location.hash, provider };
  sessionStorage.setItem(PENDING_KEY, JSON.stringify(pending));
  const challenge = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(pending.verifier));
  const url = buildUrl(provider.authorization_endpoint, {
    response_type: "code",
    client_id: provider.client_id,
    scope: provider.scope,
    redirect_uri: REDIRECT_URI,
    state: pending.state,
    nonce: generateSecret(), // Some providers require one. The ID token authenticates nothing here.
    code_challenge: encodeBase64Url(new Uint8Array(challenge)),
    code_challenge_method: "S256",
  });
  location.assign(url);
}

/** If the page's URL is the provider's redirect, redeems its code and restores the earlier screen. */
async function completeSignIn() {
  const query = new URLSearchParams(location.search);
  if (!query.has("state")) return;
  /** @type {PendingSignIn | null} */
  const pending = JSON.parse(sessionStorage.getItem(PENDING_KEY) ?? "null");
  sessionStorage.removeItem(PENDING_KEY);
  history.replaceState(null, "", REDIRECT_URI + (pending?.hash ?? ""));
  if (pending?.state !== query.get("state")) throw new Error("It was not started in this tab.");
  if (query.has("error")) throw new Error(`The provider answered ${query.get("error")}.`);
  const tokens = await fetchJson("v1/sign-in", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({
      code: query.get("code"),
      code_verifier: pending.verifier,
      redirect_uri: REDIRECT_URI,
    }),
  });
  sessionStorage.setItem(TOKEN_KEY, tokens.access_token);
  const { end_session_endpoint: endpoint, client_id } = pending.provider;
  if (endpoint) {
    const hint = tokens.id_token && { id_token_hint: tokens.id_token };
    const parameters = { client_id, post_logout_redirect_uri: REDIRECT_URI, ...hint };
    sessionStorage.setItem(LOGOUT_URL_KEY, buildUrl(endpoint, parameters));
  }
}

/** Discards the token and everything on the screen, and ends the session at the provider. */
function signOut() {
  const logoutUrl = sessionStorage.getItem(LOGOUT_URL_KEY);
  sessionStorage.clear();
  document.body.replaceChildren(); // The Back button could otherwise restore it from the cache.
  location.replace(logoutUrl ?? REDIRECT_URI);
}

/** Shows who the stored token belongs to. */
export async function showUser() {
  const token = sessionStorage.getItem(TOKEN_KEY);
  const headers = { Authorization: `Bearer ${token}` };
  const user = token && (await fetchJson("v1/me", { headers }).catch(() => null));
  const name = getElement("user-name");
  name.textContent = user ? user.name.replace(/^oidc:/, "") : "";
  name.title = user ? `Scopes: ${user.scopes.join(", ") || "none"}` : "";
  getElement("sign-out").hidden = !token;
}

/** @param {Error} error */
function showSignInError(error) {
  getElement("sign-in-error").textContent = `Sign-in failed. ${error.message}`;
}

/** Connects the buttons, and completes a pending sign-in. Await it before the first API call. */
export async function initializeSession() {
  const signInButton = getElement("sign-in");
  signInButton.addEventListener("click", () => startSignIn().catch(showSignInError));
  getElement("sign-out").addEventListener("click", signOut);
  await completeSignIn().catch(showSignInError);
  // Not awaited: a provider that is down must not delay a user who has an API token.
  fetch("v1/sign-in")
    .then((response) => response.json())
    .then(({ provider }) => {
      signInButton.hidden = provider === null;
    }, showSignInError);
  showUser();
}
