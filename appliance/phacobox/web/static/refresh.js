// Updates the page in place from the server, without discarding input.

import { queryAll, showToast, sleep } from "./dom.js";
import { fetchInBackground, hasUnsavedInput, lockPage, poll } from "./session.js";

const REFRESH_MS = 5_000;
const IN_USE = "form[data-edited], dialog[open], :is(input:not([type=checkbox]), select, textarea):focus";

const getHtml = (part) => part.outerHTML.replaceAll(/name="csrf_token" value=".*?"/g, "");
const lastHtml = new Map(queryAll("[data-swap]").map((part) => [part.id, getHtml(part)]));
const offlineBanner = document.getElementById("offline");

// Returns the server's current version of this page, or null if it is unavailable.
export async function fetchPage() {
  const response = await fetchInBackground(location.href).catch(() => null);
  const html = response && response.status < 500 ? await response.text().catch(() => null) : null;
  if (html === null && offlineBanner.hidden) {
    offlineBanner.textContent = `Not answering since ${new Date().toLocaleTimeString("en-GB")}.`;
  }
  offlineBanner.hidden = html !== null;
  if (html === null || response.status === 401) return null;
  const page = new DOMParser().parseFromString(html, "text/html");
  if (response.ok && page.body.dataset.account === document.body.dataset.account) return page;
  if (response.ok) lockPage();
  else if (!hasUnsavedInput()) location.reload(); // Shows the error page.
  return null;
}

// Replaces the parts marked data-swap that have changed, unless they are being edited. The part
// that contains `submittedForm` is always replaced. Checkboxes marked data-kept stay checked.
export async function refreshPage(submittedForm = null) {
  const page = await fetchPage();
  if (!page) return;
  if (page.body.dataset.layout !== document.body.dataset.layout && !hasUnsavedInput()) return location.reload();
  const focused = document.activeElement;
  const focusedPart = focused.closest("[data-swap]")?.id;
  const checkedIds = queryAll("[data-kept]:checked").map((box) => box.id);
  let swapped = false;
  for (const part of queryAll("[data-swap]", page)) {
    const old = document.getElementById(part.id);
    const isStale = old && getHtml(part) !== lastHtml.get(part.id) && !old.querySelector(IN_USE);
    if (!isStale && !old?.contains(submittedForm)) continue;
    lastHtml.set(part.id, getHtml(part));
    old.replaceWith(part);
    swapped = true;
  }
  for (const box of queryAll("[data-kept]")) box.checked = checkedIds.includes(box.id);
  document.body.dataset.polling = page.body.dataset.polling;
  if (!focused.isConnected) {
    const next = document.getElementById(focused.id) ?? document.getElementById(focusedPart);
    if (next && !next.matches("button, input, select, textarea")) next.tabIndex = -1;
    next?.focus({ preventScroll: true });
  }
  queryAll(".toast", page).forEach((message) => showToast(message.textContent));
  if (swapped || submittedForm) document.dispatchEvent(new Event("refreshed"));
}

const needsRefresh = () => document.body.dataset.polling || !offlineBanner.hidden;
sleep(REFRESH_MS).then(() => poll(async () => needsRefresh() && refreshPage(), REFRESH_MS));
