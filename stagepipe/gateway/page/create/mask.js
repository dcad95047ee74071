// A dialog in which the user paints the part of a picture that is to be made anew.

import { isAccepted } from "../confirm.js";
import { find } from "../dom.js";

const SIDE = 1024; // The server stretches a mask over its picture, so the sizes need not match.

const dialog = find("#painter");
const [backdrop, strokes] = dialog.querySelectorAll("canvas");
const pen = strokes.getContext("2d");
const done = find(".primary", dialog);

// Takes an <img> or a <video>, or null for a file that the browser cannot show. Resolves to a PNG, or to null.
export async function paintMask(source) {
  const [width, height] = [source?.naturalWidth || source?.videoWidth, source?.naturalHeight || source?.videoHeight];
  find(".easel", dialog).hidden = !width;
  find(".error", dialog).hidden = Boolean(width);
  if (width) {
    const scale = SIDE / Math.max(width, height);
    for (const canvas of [backdrop, strokes]) Object.assign(canvas, { width: width * scale, height: height * scale });
    backdrop.getContext("2d").drawImage(source, 0, 0, backdrop.width, backdrop.height);
  }
  clear();
  if (!(await isAccepted(dialog))) return null;
  // In an opaque mask, white means repaint.
  Object.assign(pen, { globalCompositeOperation: "destination-over", fillStyle: "black" });
  pen.fillRect(0, 0, strokes.width, strokes.height);
  return new File([await new Promise((resolve) => strokes.toBlob(resolve))], "mask.png", { type: "image/png" });
}

function clear() {
  pen.reset();
  done.disabled = true;
}

function drawTo(event) {
  const scale = strokes.width / strokes.clientWidth;
  pen.lineTo(event.offsetX * scale, event.offsetY * scale);
  pen.stroke();
}

strokes.addEventListener("pointerdown", (event) => {
  strokes.setPointerCapture(event.pointerId);
  Object.assign(pen, { lineWidth: find("input", dialog).valueAsNumber, lineCap: "round", lineJoin: "round", strokeStyle: "white" });
  pen.beginPath();
  drawTo(event); // This only places the pen, and the second leaves a dot.
  drawTo(event);
  done.disabled = false;
});
strokes.addEventListener("pointermove", (event) => strokes.hasPointerCapture(event.pointerId) && drawTo(event));
find(".clear", dialog).addEventListener("click", clear);
