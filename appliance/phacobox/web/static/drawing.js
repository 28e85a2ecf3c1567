// Draws outlines and tips on a canvas that overlays a video or an image.

export class Drawing {
  constructor(canvas) {
    this.canvas = canvas;
    this.context = canvas.getContext("2d");
    this.colours = JSON.parse(canvas.dataset.colours);
  }

  // Clears the canvas. Maps coordinates within [width, height] to an image with ratio `aspect`.
  beginFrame([width, height], aspect = width / height) {
    const { canvas, context } = this;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    const shownWidth = Math.min(canvas.width, canvas.height * aspect);
    const shownHeight = shownWidth / aspect;
    this.toCanvas = ([x, y]) => [
      (canvas.width - shownWidth) / 2 + (x / width) * shownWidth,
      (canvas.height - shownHeight) / 2 + (y / height) * shownHeight,
    ];
    context.lineJoin = context.lineCap = "round";
  }

  clear() {
    this.beginFrame([1, 1]);
  }

  drawOutline(name, points) {
    this.#tracePath(name, points, 1.5);
    this.context.closePath();
    this.context.stroke();
    if (name === "pupil" || name === "limbus") return; // a tint would hide the capsule
    this.context.globalAlpha = 0.22;
    this.context.fill();
    this.context.globalAlpha = 1;
  }

  drawTrail(name, points) {
    this.#tracePath(name, points, 2.5);
    this.context.stroke();
    this.context.beginPath();
    this.context.arc(...this.toCanvas(points.at(-1)), 4 * devicePixelRatio, 0, 2 * Math.PI);
    this.context.fill();
  }

  #tracePath(name, points, width) {
    this.context.strokeStyle = this.context.fillStyle = `rgb(${this.colours[name]})`;
    this.context.lineWidth = width * devicePixelRatio;
    this.context.beginPath();
    for (const point of points) this.context.lineTo(...this.toCanvas(point));
  }
}
