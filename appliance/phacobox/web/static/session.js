// Background requests, the CSRF token, and what happens when the session ends.

import { queryAll, sleep } from "./dom.js";

export const SCRIPT_HEADERS = { "X-Requested-With": "script" };
const BACKGROUND_HEADERS = { ...SCRIPT_HEADERS, "X-Background": "yes" }; // Does not extend the session.
const TIMEOUT_MS = 15_000;
const RETRY_MS = 2_000;
const KEEP_ALIVE_MS = 60_000;

export const hasUnsavedInput = () => document.querySelector("form[data-edited]") !== null;

// Returns the name of the signed-in account, or null. Signing in again changes the CSRF token, so
// this also updates the page's forms.
export async function renewSession(headers = SCRIPT_HEADERS) {
  const response = await fetch("/still-here", { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.status === 401) return null;
  if (!response.ok) throw new Error(`/still-here: status ${response.status}`);
  for (const input of queryAll("[name=csrf_token]")) input.value = response.headers.get("X-CSRFToken");
  return decodeURIComponent(response.headers.get("X-Account"));
}

// Returns an error message, or "" if the page's account is signed in and can submit a form.
export async function checkSession() {
  const account = await renewSession().catch(() => undefined);
  if (account === undefined) return "The unit did not answer. Check the network.";
  if (account === document.body.dataset.account) return "";
  return "You have been signed out. Sign in again in another tab, then retry.";
}

// Takes patient data off the screen. With unsaved input, hides the page until its user signs in again.
export async function lockPage() {
  const [content, notice] = [document.getElementById("content"), document.getElementById("signed-out")];
  if (!hasUnsavedInput()) return location.reload();
  if (content.hidden) return;
  content.hidden = true;
  notice.showModal();
  let account = null;
  while (!account) account = await sleep(RETRY_MS).then(() => renewSession(BACKGROUND_HEADERS)).catch(() => null);
  if (account !== document.body.dataset.account) return location.reload();
  content.hidden = false;
  notice.close();
}

export async function fetchInBackground(url) {
  const response = await fetch(url, { headers: BACKGROUND_HEADERS, signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.status === 401) lockPage();
  return response;
}

// Calls never overlap. Pauses while the page is hidden, and backs off after an error.
export async function poll(callback, intervalMs) {
  for (;;) {
    const startMs = performance.now();
    const failed = !document.hidden && (await callback().then(() => false, () => true));
    await sleep(failed ? RETRY_MS : intervalMs - (performance.now() - startMs));
  }
}

// Input, video playback and uploads extend the session.
let active = false;
for (const type of ["pointerdown", "keydown", "wheel", "timeupdate"]) {
  document.addEventListener(type, () => (active = true), { capture: true, passive: true });
}
setInterval(async () => {
  const headers = active || document.querySelector("form[aria-busy=true]") ? SCRIPT_HEADERS : BACKGROUND_HEADERS;
  active = false;
  const expected = document.body.dataset.account;
  if ((await renewSession(headers).catch(() => expected)) !== expected) lockPage();
}, KEEP_ALIVE_MS);
