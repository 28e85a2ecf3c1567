// Loaded by every page: dialogs, tabs and toasts.

import { delegateEvent, queryAll, showToast } from "./dom.js";
import { resetForm } from "./forms.js";

// A dialog always opens with its defaults, so that an export is pseudonymised unless chosen anew.
delegateEvent("click", "[data-opens]", (button) => {
  const dialog = document.getElementById(button.dataset.opens);
  queryAll("form:not([aria-busy=true]), form:has([name=identified])", dialog).forEach(resetForm);
  dialog.showModal();
});
delegateEvent("click", "[data-closes]", (button) => button.closest("dialog").close());
document.addEventListener("close", ({ target }) => delete target.querySelector("form")?.dataset.edited, true);
delegateEvent("click", "[data-prints]", () => print());

function showTab(selected) {
  for (const tab of queryAll("[role=tab]")) {
    tab.ariaSelected = String(tab === selected);
    tab.tabIndex = tab === selected ? 0 : -1;
    document.getElementById(tab.getAttribute("aria-controls")).hidden = tab !== selected;
  }
}

function selectTab(tab) {
  showTab(tab);
  tab.focus();
}

delegateEvent("click", "[role=tab]", selectTab);
delegateEvent("keydown", "[role=tab]", (tab, event) => {
  const tabs = queryAll("[role=tab]");
  const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (offset) selectTab(tabs.at((tabs.indexOf(tab) + offset) % tabs.length));
});

queryAll(".toast").forEach((message) => showToast(message.textContent));
showTab(document.querySelector("[role=tab]"));
