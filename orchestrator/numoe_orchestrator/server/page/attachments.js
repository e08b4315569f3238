// The images that wait to go with the next message. They come from the picker, the clipboard or a drop.

import { byId, element, quietButton } from "./dom.js";

const LONGEST_SIDE = 2048; // No encoder looks closer, and the browser's storage is small.
const QUALITY = 0.9;

let waiting = [];

export function setUpAttachments() {
  const picker = byId("picker");
  byId("attach").onclick = () => picker.click();
  picker.onchange = async () => {
    await attach([...picker.files]);
    picker.value = "";
  };
  byId("input").onpaste = ({ clipboardData }) => void attach([...clipboardData.files]);
  byId("talk").ondragover = (event) => event.preventDefault();
  byId("talk").ondrop = (event) => {
    if (event.dataTransfer.files.length) event.preventDefault();
    attach([...event.dataTransfer.files]);
  };
}

export function hasAttachments() {
  return waiting.length > 0;
}

// Returns the images' data URLs.
export function takeAttachments() {
  const taken = waiting;
  waiting = [];
  show();
  return taken;
}

export function thumbnail(url) {
  return element("img", { className: "thumbnail", src: url, alt: "An attached image" });
}

async function attach(files) {
  const failed = [];
  for (const file of files) {
    try {
      const url = await asDataUrl(file);
      waiting.push(url);
    } catch {
      failed.push(file.name);
    }
  }
  show(failed);
}

async function asDataUrl(file) {
  const image = await createImageBitmap(file);
  const scale = Math.min(1, LONGEST_SIDE / Math.max(image.width, image.height));
  const canvas = element("canvas", { width: Math.ceil(scale * image.width), height: Math.ceil(scale * image.height) });
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/webp", QUALITY);
}

function show(failed = []) {
  const items = waiting.flatMap((url, index) => {
    const remove = () => {
      waiting.splice(index, 1);
      show();
      byId("input").focus();
    };
    return [thumbnail(url), quietButton("×", remove, { ariaLabel: "Remove the image" })];
  });
  const complaints = failed.map((name) => element("span", { className: "note", role: "alert" }, `${name} is no image.`));
  byId("attachments").replaceChildren(...items, ...complaints);
}
