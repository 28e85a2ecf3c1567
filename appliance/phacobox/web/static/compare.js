// Plays one step of two cases together, each from its own start, skipping the gaps within it.

import { Player, formatTime } from "./player.js";
import { queryAll } from "./dom.js";

const TICK_MS = 100;

const button = document.getElementById("play");
const slider = document.getElementById("position");

class Side {
  constructor(screen) {
    this.video = new Player(screen).video;
    this.spans = JSON.parse(screen.dataset.spans);
    this.lengthS = this.spans.reduce((sum, [start, end]) => sum + end - start, 0);
  }

  // Seconds of the step before the playback position.
  get playedS() {
    const now = this.video.currentTime;
    return this.spans.reduce((sum, [start, end]) => sum + Math.max(Math.min(now, end) - start, 0), 0);
  }

  get finished() {
    return this.video.ended || this.video.currentTime >= this.spans.at(-1)[1] - 0.001;
  }

  seek(offsetS) {
    for (const [start, end] of this.spans) {
      if (offsetS < end - start) return (this.video.currentTime = start + offsetS);
      offsetS -= end - start;
    }
    return (this.video.currentTime = this.spans.at(-1)[1]);
  }

  skipGaps() {
    if (this.finished) return this.video.pause();
    const [start] = this.spans.find(([, end]) => this.video.currentTime < end);
    if (this.video.currentTime < start - 0.01) this.video.currentTime = start;
  }
}

const sides = queryAll("[data-spans]").map((screen) => new Side(screen));
const isPlaying = () => sides.some((side) => !side.video.paused);

function playAll() {
  for (const side of sides) if (!side.finished) side.video.play().catch(() => {});
}

function seekAll(offsetS) {
  const resume = isPlaying();
  sides.forEach((side) => side.seek(offsetS));
  if (resume) playAll();
}

button.addEventListener("click", () => {
  if (isPlaying()) return sides.forEach((side) => side.video.pause());
  if (sides.every((side) => side.finished)) seekAll(0);
  playAll();
});
slider.addEventListener("input", () => seekAll(Number(slider.value)));
slider.max = Math.max(...sides.map((side) => side.lengthS));
seekAll(0);

setInterval(() => {
  if (isPlaying()) {
    sides.forEach((side) => side.skipGaps());
    slider.value = Math.max(...sides.map((side) => side.playedS));
  }
  const label = isPlaying() ? "Pause" : "Play both";
  if (button.textContent !== label) button.textContent = label;
  document.getElementById("elapsed").value = formatTime(Number(slider.value));
}, TICK_MS);
