// The case page: synchronises the video with the timeline and the time fields.

import { Player, formatTime } from "./player.js";
import { delegateEvent, queryAll } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";
const SEEK_STEP_S = 5;

const screen = document.querySelector("[data-overlay-url]");
const video = screen && new Player(screen).video;
const getVideoTime = () => video?.currentTime ?? 0;
let loadedVersion;
let timeField; // The most recently focused input of the steps table.

function seekVideo(timeS) {
  if (!video) return;
  video.currentTime = timeS;
  screen.scrollIntoView({ block: "nearest", behavior: "smooth" });
}

function showVideoTime() {
  for (const input of queryAll("input[data-follows-video]")) {
    if (!("edited" in input.dataset)) input.value = formatTime(getVideoTime(), 1);
  }
  const axis = document.querySelector("[data-duration]");
  if (!axis || !video) return;
  const x = `${(100 * getVideoTime()) / axis.dataset.duration}%`;
  for (const end of ["x1", "x2"]) axis.querySelector(".playhead").setAttribute(end, x);
  const { steps, titles } = document.getElementById("time").dataset;
  const step = JSON.parse(steps).find((candidate) => candidate.start_s <= getVideoTime() + 0.01 && getVideoTime() < candidate.end_s);
  document.getElementById("now-step").textContent = step ? JSON.parse(titles)[step.step] : "";
}

// The video of a running case grows until the final file replaces it. Keeps the playback position.
function reloadIfChanged() {
  const version = document.getElementById("heading").dataset.video;
  if (!video || version === (loadedVersion ??= version)) return;
  const { currentTime, paused, playbackRate } = video;
  video.src = `${video.src.split("?")[0]}?version=${(loadedVersion = version)}`;
  Object.assign(video, { currentTime, playbackRate, autoplay: !paused });
}

function initialiseTimeline() {
  reloadIfChanged();
  const axis = document.querySelector("[data-duration]");
  if (axis && video && !axis.querySelector(".playhead")) {
    const playhead = axis.appendChild(document.createElementNS(SVG, "line"));
    playhead.setAttribute("class", "playhead");
    playhead.setAttribute("y2", axis.getAttribute("height") - 18);
    for (const mark of queryAll("[data-start]", axis)) {
      mark.setAttribute("tabindex", 0);
      mark.setAttribute("role", "button");
    }
  }
  showVideoTime();
}

delegateEvent("click", "[data-start], [data-duration]", (target, event) => {
  const { left, width } = target.getBoundingClientRect();
  const { start, duration } = target.dataset;
  seekVideo(start === undefined ? ((event.clientX - left) / width) * duration : Number(start));
});

delegateEvent("keydown", "body", (_, event) => {
  const { key, target } = event;
  if (!video || event.ctrlKey || event.metaKey || event.altKey) return;
  if (target.matches("input, select, textarea, video, [role=tab], .scroll")) return;
  const onMark = target.matches("rect[data-start]");
  if (onMark && (key === "Enter" || key === " ")) seekVideo(Number(target.dataset.start));
  else if (key === "k") video.paused ? video.play() : video.pause();
  else if (key === "ArrowLeft") seekVideo(getVideoTime() - SEEK_STEP_S);
  else if (key === "ArrowRight") seekVideo(getVideoTime() + SEEK_STEP_S);
  else return;
  event.preventDefault();
});

delegateEvent("focusin", ".steps input", (input) => {
  document.querySelector(".steps .selected")?.classList.remove("selected");
  (timeField = input).classList.add("selected");
});

delegateEvent("click", "#take-time", () => {
  if (!timeField?.isConnected) return document.querySelector(".steps input")?.focus();
  timeField.value = formatTime(getVideoTime(), 1);
  timeField.form.dataset.edited = "";
});

delegateEvent("click", "#add-step", ({ form }) => {
  const rows = form.querySelector("tbody");
  rows.append(document.getElementById("step-row").content.cloneNode(true));
  for (const input of queryAll("input", rows.lastElementChild)) input.value = formatTime(getVideoTime(), 1);
  rows.lastElementChild.querySelector("select").focus();
  form.dataset.edited = "";
});

delegateEvent("change", "#clip-of", ({ form, value }) => {
  [form.elements.start.value, form.elements.end.value] = value.split(" ");
});

video?.addEventListener("timeupdate", showVideoTime);
video?.addEventListener("seeking", showVideoTime);
document.addEventListener("refreshed", initialiseTimeline);
initialiseTimeline();
