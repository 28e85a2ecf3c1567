// Submits forms without reloading the page. A rejected form keeps its input.

import { createElement, delegateEvent, queryAll } from "./dom.js";
import { fetchPage, refreshPage } from "./refresh.js";
import { checkSession, renewSession } from "./session.js";

function postForm(form, url, data) {
  const request = new XMLHttpRequest(); // fetch cannot report upload progress.
  request.open("POST", url);
  request.setRequestHeader("X-Requested-With", "script");
  request.responseType = "blob";
  const bar = form.querySelector("progress") ?? createElement("progress");
  bar.hidden = false;
  request.upload.onprogress = ({ loaded, total }) =>
    loaded < total ? (bar.value = loaded / total) : bar.removeAttribute("value");
  data.set("csrf_token", form.elements.csrf_token.value);
  request.send(data);
  return new Promise((resolve) => (request.onloadend = () => resolve(request))).finally(() => (bar.hidden = true));
}

function downloadBlob(blob, name) {
  const link = Object.assign(createElement("a"), { href: URL.createObjectURL(blob), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

function showFormError(form, text) {
  const message = createElement("p", "problem", text);
  message.setAttribute("role", "alert");
  form.append(message);
  message.scrollIntoView({ block: "nearest" });
  return message;
}

export function resetForm(form) {
  form.reset();
  for (const element of [form, ...form.elements]) delete element.dataset.edited;
  queryAll(".problem, .override", form).forEach((element) => element.remove());
}

// Gives the fields that the user has not edited their current stored values, so that overriding a
// conflict changes only what the user typed. Tables of rows handle the "conflict" event themselves.
async function updateUneditedFields(form) {
  const part = (await fetchPage())?.getElementById(form.closest("[data-swap]")?.id);
  const current = queryAll("form", part ?? new DocumentFragment()).find(
    (candidate) => candidate.getAttribute("action") === form.getAttribute("action"),
  );
  if (!current) return;
  const values = new FormData(current);
  const editedNames = queryAll("[data-edited]", form).map((field) => field.name);
  for (const field of queryAll("input:not([type=hidden], [type=file], [data-follows-video]), select", form)) {
    if (field.closest("table") || editedNames.includes(field.name) || !current.elements.namedItem(field.name)) continue;
    if (field.matches("[type=checkbox], [type=radio]")) field.checked = values.getAll(field.name).includes(field.value);
    else field.value = values.get(field.name);
  }
  form.dispatchEvent(new CustomEvent("conflict", { bubbles: true, detail: current }));
}

// Overriding needs its own button, so that a double click on the submit button cannot do it.
function showConflict(form, submitter, { error, revision }) {
  form.dataset.edited = ""; // Prevents a refresh from removing the message.
  const button = Object.assign(createElement("button", "small", "Apply anyway"), { type: "button" });
  button.onclick = () => {
    form.append(Object.assign(createElement("input", "override"), { type: "hidden", name: "revision", value: revision }));
    form.requestSubmit(submitter);
  };
  showFormError(form, error).append(button);
}

async function submitForm(form, submitter, data) {
  const sessionError = await checkSession();
  if (sessionError) return showFormError(form, sessionError);
  if ("plain" in form.dataset) {
    form.submit(); // The browser handles the response: a new page, or a streamed download.
    return form.closest("dialog")?.close();
  }
  const response = await postForm(form, submitter?.getAttribute("formaction") ?? form.getAttribute("action"), data);
  const download = /filename=(.+)/.exec(response.getResponseHeader("Content-Disposition") ?? "");
  const body = download ? {} : await new Response(response.response).json().catch(() => ({}));
  if (body.revision) return updateUneditedFields(form).then(() => showConflict(form, submitter, body));
  if (!download && !body.location) {
    return showFormError(form, body.error ?? "The unit did not answer. Check the network and its free disk space.");
  }
  delete form.dataset.edited;
  form.closest("dialog")?.close();
  if (download) return downloadBlob(response.response, download[1]);
  const target = new URL(body.location, location.href);
  if (target.pathname + target.search !== location.pathname + location.search) return location.assign(target);
  if (!form.closest("[data-swap]")) resetForm(form);
  await refreshPage(form);
}

delegateEvent("submit", "form[method=post]:not(#sign-out)", async (form, event) => {
  event.preventDefault();
  const data = new FormData(form, event.submitter); // Read first: polling may change hidden fields.
  const question = (form.querySelector("option[data-confirm]:checked") ?? event.submitter)?.dataset.confirm;
  if (form.ariaBusy === "true" || (question && !confirm(question))) return;
  form.querySelector(".problem")?.remove();
  const files = queryAll("input[type=file]", form).flatMap((input) => [...input.files]);
  if (files.reduce((sum, file) => sum + file.size, 0) > Number(form.dataset.maxBytes)) {
    return showFormError(form, `That is too large. The limit is ${form.dataset.maxBytes / 1e9} GB.`);
  }
  form.ariaBusy = "true";
  await submitForm(form, event.submitter, data).finally(() => (form.ariaBusy = "false"));
});

delegateEvent("submit", "#sign-out", async (form, event) => {
  event.preventDefault();
  if (await renewSession().catch(() => null)) form.submit();
  else location.reload();
});

delegateEvent("input", "form[method=post]", (form, { target }) => (form.dataset.edited = target.dataset.edited = ""));
delegateEvent("change", "form[data-auto-submit] select", (select) => select.form.requestSubmit());
delegateEvent("click", "[data-removes-row]", (button) => {
  button.form.dataset.edited = "";
  button.closest("tr").remove();
});
