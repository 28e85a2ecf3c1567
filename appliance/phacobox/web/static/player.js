// A video with masks and tip trails overlaid, which are fetched in windows of WINDOW_S.

import { Drawing } from "./drawing.js";
import { delegateEvent } from "./dom.js";
import { fetchInBackground } from "./session.js";

const WINDOW_S = 10;
const TRAIL_S = 1.5;
const MAX_GAP_S = 0.25; // Overlays further than this from the displayed frame are not drawn.
const TOLERANCE_S = 0.002;

export function formatTime(seconds, decimals = 0) {
  const rounded = Number(seconds.toFixed(decimals));
  const rest = (rounded % 60).toFixed(decimals).padStart(decimals ? 3 + decimals : 2, "0");
  return `${Math.floor(rounded / 60)}:${rest}`;
}

export class Player {
  #windows = new Map();
  #frameS = 0; // The displayed frame's time, which in sparse video is well before currentTime.

  constructor(screen) {
    this.video = screen.querySelector("video");
    this.drawing = new Drawing(screen.querySelector("canvas"));
    this.url = screen.dataset.overlayUrl;
    this.#trackFrames();
    new ResizeObserver(() => this.draw()).observe(screen);
    delegateEvent("change", "[data-shows]", () => this.draw());
    delegateEvent("change", "#speed", ({ value }) => (this.video.playbackRate = Number(value)));
    document.addEventListener("refreshed", () => {
      this.#windows.clear();
      this.draw();
    });
  }

  draw() {
    const isShown = (what) => document.querySelector(`[data-shows=${what}]`)?.checked;
    const overlay = (isShown("masks") || isShown("trails")) && this.#getOverlay(this.#frameS);
    if (!overlay?.size) return this.drawing.clear();
    this.drawing.beginFrame(overlay.size);
    if (isShown("masks")) this.#drawMasks(overlay.outlines);
    if (isShown("trails")) this.#drawTrails(overlay.tips);
  }

  #trackFrames() {
    const show = (timeS) => {
      this.#frameS = timeS;
      this.draw();
    };
    const next = () =>
      this.video.requestVideoFrameCallback((_, frame) => {
        show(frame.mediaTime);
        next();
      });
    if (this.video.requestVideoFrameCallback) next();
    else this.video.addEventListener("timeupdate", () => show(this.video.currentTime));
  }

  #getOverlay(timeS) {
    const current = Math.floor(timeS / WINDOW_S);
    const required = [current, current + 1];
    for (const old of this.#windows.keys()) if (!required.includes(old)) this.#windows.delete(old);
    for (const index of required.filter((index) => !this.#windows.has(index))) {
      this.#windows.set(index, null);
      fetchInBackground(`${this.url}?window=${index}`).then(async (response) => {
        if (!response.ok) return;
        this.#windows.set(index, await response.json());
        this.draw();
      }).catch(() => {}); // The video plays on without an overlay.
    }
    return this.#windows.get(current);
  }

  #drawMasks(outlines) {
    const getDistanceS = ([timeS]) => Math.abs(timeS - this.#frameS);
    const nearest = Math.min(MAX_GAP_S, ...outlines.map(getDistanceS));
    const atS = outlines.find((outline) => getDistanceS(outline) === nearest)?.[0];
    for (const [, name, flat] of outlines.filter(([timeS]) => timeS === atS)) {
      const points = Array.from({ length: flat.length / 2 }, (_, i) => flat.slice(2 * i, 2 * i + 2));
      this.drawing.drawOutline(name, points);
    }
  }

  #drawTrails(tips) {
    for (const [name, rows] of Object.entries(tips)) {
      const points = [];
      let laterS = this.#frameS;
      for (const [timeS, x, y] of rows.filter(([timeS]) => timeS <= laterS + TOLERANCE_S).reverse()) {
        if (laterS - timeS > MAX_GAP_S || this.#frameS - timeS > TRAIL_S) break;
        points.unshift([x, y]);
        laterS = timeS;
      }
      if (points.length) this.drawing.drawTrail(name, points);
    }
  }
}
