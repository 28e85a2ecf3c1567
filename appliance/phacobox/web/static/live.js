// The live page: the preview image and the status of the running case.

import { Drawing } from "./drawing.js";
import { createElement, queryAll } from "./dom.js";
import { fetchInBackground, poll } from "./session.js";

const POLL_MS = 125;
const IDLE_MS = 1000;

const image = document.getElementById("picture");
const drawing = new Drawing(document.querySelector(".screen canvas"));
const getPart = (name) => document.querySelector(`[data-live=${name}]`);

function setText(name, text) {
  if (getPart(name).textContent !== text) getPart(name).textContent = text;
}

function setItems(name, texts = []) {
  if (queryAll("li", getPart(name)).map((item) => item.textContent).join() === texts.join()) return;
  getPart(name).replaceChildren(...texts.map((text) => createElement("li", "", text)));
}

function showState(status) {
  for (const name of ["signal", "state", "step", "elapsed"]) setText(name, status[name] ?? "–");
  getPart("signal").className = `badge ${status.good ? "good" : "warn"}`;
  getPart("state").classList.toggle("recording", Boolean(status.recording));
  for (const name of ["alerting", "alerts", "problems"]) setItems(name, status[name]);
  for (const meter of queryAll("meter[data-risk]")) {
    const risk = status.risks?.[meter.dataset.risk] ?? null;
    meter.value = risk ?? 0;
    meter.nextElementSibling.textContent = risk === null ? "not measured" : risk < 1 ? "low" : "high";
  }
  for (const button of queryAll("button[name=command]")) button.disabled = !status.commands.includes(button.value);
  document.querySelector("input[name=case_id]").value = status.case_id ?? "";
  getPart("case").hidden = !status.case;
  getPart("case").href = status.case ?? "";
}

async function showImage(status) {
  const response = status.watching && status.good && (await fetchInBackground(image.dataset.source));
  const live = response?.status === 200;
  if (live) {
    URL.revokeObjectURL(image.src);
    image.src = URL.createObjectURL(await response.blob());
    await image.decode();
  }
  image.hidden = !live;
  const forbidden = "Live video is shown to teachers, and to the surgeon of the running case.";
  setText("blank", live ? "" : !status.good ? status.signal : status.watching ? status.state : forbidden);
  if (!live || !document.getElementById("overlays").checked) return drawing.clear();
  drawing.beginFrame([1, 1], image.naturalWidth / image.naturalHeight);
  for (const [name, polygons] of Object.entries(status.outlines)) {
    for (const polygon of polygons) drawing.drawOutline(name, polygon);
  }
  for (const [name, point] of Object.entries(status.landmarks)) {
    if (name !== "limbus") drawing.drawTrail(name, [point]);
  }
}

poll(async () => {
  const offline = { signal: "The unit is not answering", state: "Unknown", commands: [] };
  const status = await fetchInBackground("/live/status").then((response) => response.json()).catch(() => offline);
  showState(status);
  await showImage(status);
  if (!status.watching) await new Promise((resolve) => setTimeout(resolve, IDLE_MS));
}, POLL_MS);
