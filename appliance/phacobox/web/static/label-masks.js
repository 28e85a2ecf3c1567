// A mask is one byte for each pixel, row by row.

export function decodeRuns(runs, length) {
  const mask = new Uint8Array(length);
  let start = 0;
  runs.forEach((run, index) => mask.fill(index % 2, start, (start += run)));
  return mask;
}

export function encodeRuns(mask) {
  const runs = [];
  for (let start = 0, value = 0; start < mask.length; value = 1 - value) {
    const end = mask.indexOf(1 - value, start);
    runs.push((end < 0 ? mask.length : end) - start);
    start += runs.at(-1);
  }
  return runs;
}

// A round brush, dragged from one point to another. Returns the box that it touched.
export function applyBrush(mask, { width, height }, from, to, radius, value) {
  const getRange = (a, b, limit) => [
    Math.max(Math.floor(Math.min(a, b) - radius), 0),
    Math.min(Math.ceil(Math.max(a, b) + radius) + 1, limit),
  ];
  const [[left, right], [top, bottom]] = [getRange(from.x, to.x, width), getRange(from.y, to.y, height)];
  const [dx, dy] = [to.x - from.x, to.y - from.y];
  for (let y = top; y < bottom; y++) {
    for (let x = left; x < right; x++) {
      const projection = ((x - from.x) * dx + (y - from.y) * dy) / (dx * dx + dy * dy || 1);
      const along = Math.min(Math.max(projection, 0), 1);
      const [offsetX, offsetY] = [x - from.x - along * dx, y - from.y - along * dy];
      if (offsetX * offsetX + offsetY * offsetY <= radius * radius) mask[y * width + x] = value;
    }
  }
  return { left, top, right, bottom };
}

// A closed path through the points. With `smooth`, a spline, for which five or six points suffice.
export function buildOutlinePath(points, smooth) {
  const path = new Path2D();
  const at = (index) => points.at(index % points.length);
  const tension = 2 / 3 / (1 + Math.cos(Math.PI / points.length)); // exact for a circle
  const getDistance = (a, b) => Math.hypot(a.x - b.x, a.y - b.y) || 1;
  const getControlPoint = (index, side) => {
    const [before, here, after] = [at(index - 1), at(index), at(index + 1)];
    const reach = (side * tension * getDistance(here, at(index + side))) / getDistance(before, after);
    return [here.x + (after.x - before.x) * reach, here.y + (after.y - before.y) * reach];
  };
  path.moveTo(points[0].x, points[0].y);
  points.forEach((_, index) => {
    const { x, y } = at(index + 1);
    if (smooth && points.length > 3) path.bezierCurveTo(...getControlPoint(index, 1), ...getControlPoint(index + 1, -1), x, y);
    else path.lineTo(x, y);
  });
  return path;
}

export function fillPath(mask, { width, height }, path, value) {
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  context.fill(path);
  const { data } = context.getImageData(0, 0, width, height);
  for (let index = 0; index < mask.length; index++) if (data[index * 4 + 3] > 127) mask[index] = value;
}

// Draws each layer's edge, and fills the tinted layer. Redraws only `box`, if given.
export function drawLayers(canvas, layers, box) {
  const { width, height } = canvas;
  const edge = Math.max(Math.round(width / 700), 1);
  const [left, top] = [Math.max((box?.left ?? 0) - edge, 0), Math.max((box?.top ?? 0) - edge, 0)];
  const right = Math.min((box?.right ?? width) + edge, width);
  const bottom = Math.min((box?.bottom ?? height) + edge, height);
  if (right <= left || bottom <= top) return;
  const image = new ImageData(right - left, bottom - top);
  const pixels = new Uint32Array(image.data.buffer);
  for (const { mask, colour, tinted } of layers) {
    const [solid, tint] = new Uint32Array(Uint8Array.of(...colour, 255, ...colour, 70).buffer);
    for (let y = top; y < bottom; y++) {
      for (let x = left, at = y * width + left; x < right; x++, at++) {
        if (!mask[at]) continue;
        const within = x >= edge && y >= edge && x < width - edge && y < height - edge;
        const inner = within && mask[at - edge] & mask[at + edge] & mask[at - edge * width] & mask[at + edge * width];
        if (!inner || tinted) pixels[(y - top) * image.width + x - left] = inner ? tint : solid;
      }
    }
  }
  canvas.getContext("2d").putImageData(image, left, top);
}
