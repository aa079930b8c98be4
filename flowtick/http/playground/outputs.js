// Finished outputs, each shown as its kind is: an image, a clip that plays, a stack of layers, or numbered frames.

import { button, element, saveLink } from "./dom.js";

const SMALL_SIDE = 128;

export const dataUrl = (event) => `data:${event.media_type};base64,${event.b64_json}`;

// The box that holds an image or a clip of an event's size.
export function frame(event, ...children) {
  const [width, height] = event.size.split("x").map(Number);
  const node = element("div", { class: "frame" }, ...children);
  node.style.aspectRatio = width / height;
  node.classList.toggle("small", Math.max(width, height) <= SMALL_SIDE);
  node.classList.toggle("checkerboard", event.background === "transparent");
  return node;
}

// One output's node. Each of its `files` is {event, name, blob}. `edit` takes one, if the model can edit images.
export function output(files, caption, alt, edit) {
  const [{ event }] = files;
  if (event.media_type === "video/mp4") return figure(files[0], clip(files[0], alt), caption);
  if (event.frame === undefined) return figure(files[0], image(files[0], alt), caption, edit);
  const parts = event.parameters.layers ? layers(files, caption, alt, edit) : stills(files, caption, edit);
  return element("div", { class: "parts" }, ...parts);
}

const image = (file, alt) => element("img", { src: dataUrl(file.event), alt });

function clip(file, alt) {
  const video = element("video", { controls: "", loop: "", playsinline: "", autoplay: "", "aria-label": alt });
  video.muted = true; // or it may not start by itself
  video.src = URL.createObjectURL(file.blob);
  // A clip with sound waits to be played, and then pauses any other.
  if ("audio_guidance_scale" in file.event.parameters) {
    video.autoplay = false;
    video.muted = false;
    video.addEventListener("play", () => document.querySelectorAll("video").forEach((one) => one === video || one.muted || one.pause()));
  }
  return video;
}

function figure(file, content, caption, edit) {
  const actions = [saveLink("Save", file)];
  if (edit) actions.push(button("Edit", () => edit(file)));
  const line = element("figcaption", {}, element("span", { class: "name" }, caption), element("span", { class: "links" }, ...actions));
  return element("figure", {}, frame(file.event, content), line);
}

function stills(files, caption, edit) {
  const figures = files.map((file, index) => figure(file, image(file, `Frame ${index + 1}`), `frame ${index + 1}`, edit));
  return [element("p", { class: "name" }, caption), ...figures];
}

// The stack comes first, with layer 1 at the bottom. Each layer has a switch that takes it out of the stack.
function layers(files, caption, alt, edit) {
  const stacked = files.map((file) => image(file, ""));
  const stack = frame(files[0].event, ...stacked);
  stack.setAttribute("role", "img");
  stack.setAttribute("aria-label", alt || "The layers, stacked");
  const line = element("figcaption", {}, element("span", { class: "name" }, `stacked · ${caption}`));
  const figures = files.map((file, index) => {
    const shown = element("input", { type: "checkbox", checked: "" });
    shown.addEventListener("change", () => (stacked[index].hidden = !shown.checked));
    return figure(file, image(file, `Layer ${index + 1}`), element("label", {}, shown, `layer ${index + 1}`), edit);
  });
  return [element("figure", { class: "stack" }, stack, line), ...figures];
}
