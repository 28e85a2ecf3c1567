// The capture preview, and editing its blanked regions by dragging or typing.

import { createElement, delegateEvent, queryAll } from "./dom.js";
import { fetchInBackground, poll } from "./session.js";

const PREVIEW_MS = 1000;
const MIN_REGION_FRACTION = 0.01;

const screen = document.getElementById("preview");
const image = screen.querySelector("img");
const getRows = () => document.getElementById("region-rows");

function showRegions() {
  const boxes = queryAll("tr", getRows()).map((row) => {
    const box = createElement("div", "region");
    for (const input of queryAll("input", row)) box.style[input.name] = `${input.value}%`;
    return box;
  });
  queryAll(".region", screen).forEach((old) => old.remove());
  screen.append(...boxes);
}

function addRegion(fractions) {
  getRows().append(document.getElementById("region-row").content.cloneNode(true));
  return setRegion(getRows().lastElementChild, fractions);
}

function setRegion(row, fractions) {
  queryAll("input", row).forEach((input, index) => (input.value = +(fractions[index] * 100).toFixed(1)));
  getRows().closest("form").dataset.edited = "";
  showRegions();
  return row;
}

function getPointerFractions({ clientX, clientY }) {
  const { left, top, width, height } = screen.getBoundingClientRect();
  return [(clientX - left) / width, (clientY - top) / height].map((s) => Math.min(Math.max(s, 0), 1));
}

screen.addEventListener("pointerdown", (down) => {
  const [x0, y0] = getPointerFractions(down);
  let row;
  screen.setPointerCapture(down.pointerId);
  screen.onpointermove = (move) => {
    const [x1, y1] = getPointerFractions(move);
    const fractions = [Math.min(x0, x1), Math.min(y0, y1), Math.abs(x1 - x0), Math.abs(y1 - y0)];
    if (Math.min(fractions[2], fractions[3]) >= MIN_REGION_FRACTION) row = row ? setRegion(row, fractions) : addRegion(fractions);
  };
  screen.onlostpointercapture = () => (screen.onpointermove = null);
});

delegateEvent("click", "#add-region", () => addRegion([0, 0, 0.3, 0.1]).querySelector("input").focus());
delegateEvent("click", "[data-removes-row]", showRegions);
delegateEvent("input", "#region-rows", showRegions);
// Adds the regions that someone else has saved, so that overriding the conflict keeps both sets.
delegateEvent("conflict", "#regions", (_, { detail: currentForm }) => {
  const getEdges = (row) => queryAll("input", row).map((input) => Number(input.value)).join();
  const shown = queryAll("tr", getRows()).map(getEdges);
  getRows().append(...queryAll("tbody tr", currentForm).filter((row) => !shown.includes(getEdges(row))));
  showRegions();
});
document.addEventListener("refreshed", showRegions);
showRegions();

poll(async () => {
  const response = await fetchInBackground(image.dataset.source).catch(() =>
    Response.json({ error: "The unit is not answering." }, { status: 503 }),
  );
  image.hidden = !response.ok;
  screen.querySelector("p").textContent = response.ok ? "" : (await response.json()).error;
  URL.revokeObjectURL(image.src);
  if (!response.ok) return;
  image.src = URL.createObjectURL(await response.blob());
  await image.decode();
  screen.style.aspectRatio = image.naturalWidth / image.naturalHeight;
}, PREVIEW_MS);
