// The case list: selecting cases for bulk assignment.

import { delegateEvent, queryAll } from "./dom.js";

function showSelectionCount() {
  for (const group of queryAll("[data-selects]")) {
    group.checked = queryAll("[name=case]", group.closest(group.dataset.selects)).every((box) => box.checked);
  }
  const count = queryAll("input[name=case]:checked").length;
  for (const bar of queryAll("#assign")) {
    bar.hidden = !count;
    bar.querySelector("output").value = `${count} ${count === 1 ? "case" : "cases"}`;
  }
}

delegateEvent("change", "[data-selects]", (group) => {
  for (const box of queryAll("[type=checkbox]", group.closest(group.dataset.selects))) box.checked = group.checked;
});
delegateEvent("change", "input[type=checkbox]", showSelectionCount);
delegateEvent("click", "tr[data-opens-link]", (row, event) => {
  if (!event.target.closest("a, label, input")) row.querySelector("a").click();
});
document.addEventListener("refreshed", showSelectionCount);
showSelectionCount();
