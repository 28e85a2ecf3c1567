// Edits a frame's masks with SAM 2 clicks, a brush or an outline.

import { fillPath, decodeRuns, buildOutlinePath, drawLayers, applyBrush, encodeRuns } from "./label-masks.js";
import { delegateEvent, queryAll } from "./dom.js";
import { SCRIPT_HEADERS, checkSession } from "./session.js";

const MAX_UNDO_STEPS = 40;
const CLOSING_PX = 10;
const ANATOMY = ["pupil", "limbus"];
const HINTS = {
  click: "Click what the mask lacks. To take a wrong part away, choose Remove, or right-click it.",
  brush: "Drag to paint. To rub out, choose Remove, or drag with the right button.",
  outline: "Click round the edge, then on the first point. Six points make a pupil or a limbus.",
};

const getById = (id) => document.getElementById(id);
const getInput = (name) => document.querySelector(`[name=${name}]`);
const getSelected = (name) => document.querySelector(`[name=${name}]:checked`).value;
const [canvas, marks, form, settings] = [getById("masks"), getById("marks"), getById("save"), getById("editor").dataset];
const colours = JSON.parse(settings.colours);
const length = canvas.width * canvas.height;

// Keyed by class. Entries are copied on write, so undo restores the previous object.
let layers = {};
const undoStack = [];
let corners = [];
let dragged = null;
let queue = Promise.resolve();
let pendingCount = 0;

for (const [name, runs] of Object.entries(JSON.parse(settings.masks))) {
  layers[name] = { mask: decodeRuns(runs, length), clicks: [] };
}

const getLayer = (name) => layers[name] ?? { mask: new Uint8Array(length), clicks: [] };
const showHint = (text) => (getById("advice").textContent = text ?? HINTS[getSelected("tool")]);
const disableSaving = (disabled) => queryAll("#finish, #propagate").forEach((button) => (button.disabled = disabled));
const getScale = () => canvas.width / marks.getBoundingClientRect().width;

function updateLayers(changed) {
  undoStack.push(layers);
  undoStack.splice(0, undoStack.length - MAX_UNDO_STEPS);
  layers = { ...layers, ...changed };
  form.dataset.edited = "";
}

function copyMaskForEdit(name) {
  updateLayers({ [name]: { ...getLayer(name), mask: getLayer(name).mask.slice() } });
  return layers[name].mask;
}

function drawMasks(box) {
  const active = getSelected("label");
  const names = [...Object.keys(layers).filter((name) => name !== active), active];
  drawLayers(canvas, names.map((name) => ({ ...getLayer(name), colour: colours[name], tinted: name === active })), box);
}

function drawMarks(pointer) {
  const context = marks.getContext("2d");
  const drawCircle = (x, y, radius, colour) => {
    context.beginPath();
    context.arc(x, y, radius, 0, 2 * Math.PI);
    context.fillStyle = colour;
    context.fill();
    context.stroke();
  };
  context.clearRect(0, 0, marks.width, marks.height);
  Object.assign(context, { strokeStyle: "#fff", lineWidth: 1.5 * getScale() });
  if (corners.length) context.stroke(buildOutlinePath(corners, ANATOMY.includes(getSelected("label"))));
  corners.forEach(({ x, y }, index) => drawCircle(x, y, (index ? 3 : 6) * getScale(), "#0b6580"));
  if (getSelected("tool") === "brush" && pointer) drawCircle(pointer.x, pointer.y, Number(getInput("size").value), "#0000");
  if (getSelected("tool") === "click") {
    for (const [x, y, adds] of layers[getSelected("label")]?.clicks ?? []) drawCircle(x, y, 4 * getScale(), adds ? "#1a8f4c" : "#d92d20");
  }
}

function renderEditor() {
  const hasMask = (name) => Boolean(layers[name]?.mask.includes(1));
  for (const radio of queryAll("[name=label]")) radio.parentNode.querySelector(".badge").hidden = !hasMask(radio.value);
  getInput("reclass").disabled = getById("clear").disabled = !hasMask(getSelected("label"));
  getById("undo").disabled = !undoStack.length && !corners.length;
  disableSaving(pendingCount > 0 || corners.length > 0);
  getById("brush-size").hidden = getSelected("tool") !== "brush";
  getById("close-outline").hidden = corners.length < 3;
  getById("viewport").ariaBusy = String(pendingCount > 0);
  canvas.hidden = getInput("hide").checked;
  drawMasks();
  drawMarks();
}

async function postFields(url, fields = {}) {
  const sessionError = await checkSession();
  if (sessionError) throw Object.assign(new Error(sessionError), { name: "Refused" });
  const body = new URLSearchParams({ csrf_token: form.elements.csrf_token.value, ...fields });
  const response = await fetch(url, { method: "POST", body, headers: SCRIPT_HEADERS });
  const result = await response.json();
  if (result.error) throw Object.assign(new Error(result.error), { name: "Refused" });
  return result;
}

// Serialises edits, so that each applies to the result of the previous one, even if that is a request.
function enqueueEdit(callback) {
  pendingCount += 1;
  disableSaving(true);
  getById("viewport").ariaBusy = "true";
  queue = queue
    .then(callback)
    .catch((error) => showHint(error.name === "Refused" ? error.message : "The unit did not answer. Check the network."))
    .finally(() => renderEditor((pendingCount -= 1)));
}

async function applyClick(name, { x, y }, adds) {
  const before = getLayer(name);
  if (Boolean(before.mask[y * canvas.width + x]) === adds) {
    return showHint(adds ? "That is in the mask already. Choose Remove to take it away." : "That is not in this mask.");
  }
  const clicks = [...before.clicks, [x, y, adds]];
  const fields = { label: name, mask: JSON.stringify(encodeRuns(before.mask)), clicks: JSON.stringify(clicks) };
  const mask = decodeRuns((await postFields(settings.click, fields)).mask, length);
  if (Boolean(mask[y * canvas.width + x]) !== adds) return showHint("SAM 2 sees no edge there. Use the brush or an outline.");
  updateLayers({ [name]: { mask, clicks } });
  showHint();
}

function closeOutline() {
  const [name, value] = [getSelected("label"), Number(getSelected("sign") === "add")];
  const path = buildOutlinePath(corners, ANATOMY.includes(name));
  corners = [];
  enqueueEdit(() => fillPath(copyMaskForEdit(name), canvas, path, value));
}

function getPointerPosition(event) {
  const { left, top } = marks.getBoundingClientRect();
  const clamp = (value, size) => Math.min(Math.max(Math.floor(value * getScale()), 0), size - 1);
  return { x: clamp(event.clientX - left, canvas.width), y: clamp(event.clientY - top, canvas.height) };
}

function dragBrush(point) {
  drawMasks(applyBrush(dragged.mask, canvas, dragged.from, point, Number(getInput("size").value), dragged.value));
  dragged.from = point;
}

const isAdding = (event) => (getSelected("sign") === "add") !== (event.button === 2 || event.shiftKey);

marks.addEventListener("pointerdown", (event) => {
  if (getSelected("tool") !== "brush" || pendingCount || !event.isPrimary) return;
  marks.setPointerCapture(event.pointerId);
  dragged = { mask: copyMaskForEdit(getSelected("label")), from: getPointerPosition(event), value: Number(isAdding(event)) };
  dragBrush(dragged.from);
});
marks.addEventListener("pointermove", (event) => {
  if (dragged && event.isPrimary) dragBrush(getPointerPosition(event));
  if (getSelected("tool") === "brush") drawMarks(getPointerPosition(event));
});
marks.addEventListener("lostpointercapture", () => dragged && renderEditor((dragged = null)));

// On pointerup, so that touch scrolling of the zoomed image adds no point.
marks.addEventListener("pointerup", (event) => {
  const [name, point, adds] = [getSelected("label"), getPointerPosition(event), isAdding(event)];
  if (getSelected("tool") === "click") enqueueEdit(() => applyClick(name, point, adds));
  if (getSelected("tool") !== "outline") return;
  const closes = corners.length > 2 && Math.hypot(point.x - corners[0].x, point.y - corners[0].y) < CLOSING_PX * getScale();
  if (closes) return closeOutline();
  corners.push(point);
  renderEditor();
});
marks.addEventListener("contextmenu", (event) => event.preventDefault());

delegateEvent("click", "#close-outline", closeOutline);
delegateEvent("click", "#clear", () => {
  const name = getSelected("label");
  enqueueEdit(() => updateLayers({ [name]: undefined }));
});
delegateEvent("click", "#undo", () => enqueueEdit(() => corners.pop() ?? (layers = undoStack.pop() ?? layers)));
delegateEvent("change", "[name=reclass]", (select) => {
  const [from, to] = [getSelected("label"), select.value];
  select.value = "";
  if (!to || to === from) return;
  enqueueEdit(() => {
    const other = getLayer(to).mask;
    updateLayers({ [from]: undefined, [to]: { mask: getLayer(from).mask.map((value, at) => value | other[at]), clicks: [] } });
    document.querySelector(`[name=label][value=${to}]`).click();
  });
});
// SAM 2 clicks degrade anatomy masks, so each group of classes has its own default tool.
let isAnatomySelected = true;
delegateEvent("change", "[name=label]", ({ value }) => {
  const isAnatomy = ANATOMY.includes(value);
  if (isAnatomy !== isAnatomySelected && getSelected("tool") !== "brush") {
    document.querySelector(`[name=tool][value=${isAnatomy || !settings.prepare ? "outline" : "click"}]`).checked = true;
  }
  isAnatomySelected = isAnatomy;
});
delegateEvent("change", "[name=tool], [name=label]", () => {
  corners = [];
  getById("viewport").dataset.tool = getSelected("tool");
  showHint();
  renderEditor();
});
delegateEvent("change", "[name=hide]", renderEditor);
delegateEvent("change", "[name=zoom]", () => applyZoom());

function applyZoom() {
  const [viewport, board] = [getById("viewport"), getById("board")];
  const middle = [(viewport.scrollLeft + viewport.clientWidth / 2) / viewport.scrollWidth, (viewport.scrollTop + viewport.clientHeight / 2) / viewport.scrollHeight];
  viewport.style.setProperty("--aspect", canvas.width / canvas.height);
  board.style.setProperty("--zoom", getSelected("zoom"));
  viewport.scrollTo(middle[0] * viewport.scrollWidth - viewport.clientWidth / 2, middle[1] * viewport.scrollHeight - viewport.clientHeight / 2);
  drawMarks();
}

document.addEventListener("keydown", (event) => {
  const modified = event.altKey || ((event.ctrlKey || event.metaKey) && event.key !== "z");
  if (modified || event.target.matches("select")) return;
  queryAll("[data-key]").find((control) => control.dataset.key === event.key.toLowerCase())?.click();
});

form.addEventListener("formdata", ({ formData }) => {
  const runs = Object.keys(layers).map((name) => [name, encodeRuns(getLayer(name).mask)]);
  formData.set("masks", JSON.stringify(Object.fromEntries(runs)));
});
addEventListener("beforeunload", (event) => "edited" in form.dataset && event.preventDefault());

for (const radio of queryAll("[name=label]")) {
  radio.parentNode.style.setProperty("--colour", `rgb(${colours[radio.value]})`);
}
applyZoom();
showHint();
renderEditor();
if (settings.prepare) {
  postFields(settings.prepare).catch((error) => showHint(error.message));
}
