// The files that a job is to start from. Each can be chosen, dropped on its slot, or pasted.

import { fill, find, setIcon, syncList } from "../dom.js";
import { paintMask } from "./mask.js";

const PICTURES = "image/*,.heic,.avif";
const CLIPS = "video/*,.mkv,.gif,.npy";
const KINDS = {
  image: { label: "Image", accept: PICTURES, icon: "image" },
  last_frame: { label: "Last frame", accept: PICTURES, icon: "image" },
  video: { label: "Clip", accept: CLIPS, icon: "video" },
  mask: { label: "Mask", accept: `${PICTURES},${CLIPS}`, icon: "brush" },
};

const box = find("#uploads");
const paint = find(".paint", box);

let uploads = []; // Each has a `kind`, a `file` and that file's `url`.
let slots = [];
let changed;

export const onUploadsChange = (listener) => (changed = listener);

// Those of other kinds are kept, in case the user goes back to a task that takes them.
export const uploadsFor = (offered) => uploads.filter(({ kind }) => offered.some((slot) => slot.kind === kind));

export const nameOf = (kind) => KINDS[kind].label.toLowerCase();

export function replaceUploads(files) {
  uploads.forEach(drop);
  for (const { kind, file } of files) add(kind, [file]);
}

function add(kind, files) {
  uploads.push(...files.map((file) => ({ kind, file, url: URL.createObjectURL(file) })));
}

function drop(upload) {
  URL.revokeObjectURL(upload.url);
  uploads = uploads.filter((other) => other !== upload);
}

const held = (kind) => uploads.filter((upload) => upload.kind === kind);

const maskSource = () => uploadsFor(slots).find(({ kind }) => kind === "video" || kind === "image");

export function showUploads(offered) {
  slots = offered;
  box.hidden = !slots.length;
  paint.hidden = !(maskSource() && slots.some((slot) => slot.kind === "mask"));
  const items = slots.flatMap((slot) => [...held(slot.kind), ...(held(slot.kind).length < slot.most ? [slot] : [])]);
  syncList(find("ul", box), items, {
    template: (item) => (item.file ? "#upload-template" : "#slot-template"),
    key: (item) => item.url ?? item.kind,
    create: (element, item) => (item.file ? createUpload : createSlot)(element, item),
    update(element, { kind, file, isRequired }) {
      if (!file) fill(element, { small: isRequired && !held(kind).length ? "required" : "" });
    },
  });
}

function createSlot(element, { kind }) {
  const input = find("input", element);
  Object.assign(input, { name: kind, accept: KINDS[kind].accept, multiple: kind === "image" });
  fill(element, { ".name": KINDS[kind].label });
  setIcon(find("svg", element), KINDS[kind].icon);
  input.addEventListener("change", () => {
    add(kind, [...input.files]);
    input.value = "";
    changed();
    if (!input.isConnected) find(`[data-key="${held(kind).at(-1).url}"] button`, box).focus();
  });
}

function createUpload(element, upload) {
  const { kind, file, url } = upload;
  fill(element, { ".name": KINDS[kind].label, ".file": file.name });
  element.title = file.name;
  // A browser cannot show every file that the server reads. The name is then what is left.
  const isClip = kind === "video" || file.type.startsWith("video/");
  find(isClip ? "img" : "video", element).remove();
  const picture = find("img, video", element);
  picture.addEventListener("error", () => picture.remove());
  picture.src = url;
  const remove = find("button", element);
  remove.ariaLabel = `Remove the ${nameOf(kind)} ${file.name}`;
  remove.addEventListener("click", () => {
    drop(upload);
    changed();
    find(`input[name=${kind}]`, box)?.focus();
  });
}

paint.addEventListener("click", async () => {
  const mask = await paintMask(find(`[data-key="${maskSource().url}"] :is(img, video)`, box));
  if (!mask) return;
  held("mask").forEach(drop);
  add("mask", [mask]);
  changed();
});

box.closest("form").addEventListener("paste", (event) => {
  const pictures = [...event.clipboardData.files].filter((file) => file.type.startsWith("image/"));
  // Text that is copied from a document often comes with a picture of itself.
  if (!pictures.length || event.clipboardData.getData("text") || !slots.some((slot) => slot.kind === "image")) return;
  event.preventDefault();
  add("image", pictures);
  changed();
});
