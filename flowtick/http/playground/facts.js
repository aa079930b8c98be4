// What a result says about how it was made, as a title, labels and file names. Nothing here reads the form.

import { uniqueName } from "./dom.js";
import { label } from "./labels.js";

const SCALES = ["true_cfg_scale", "guidance_scale", "guidance_scale_2", "img_cfg_scale", "strength", "noise_level", "tail_steps"];
const SLUG_LENGTH = 32;
const usedNames = new Set();

const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

export function title(model, adapter) {
  return [model, adapter || []].flat().join(" + ");
}

// Short labels for a `completed` event.
export function facts({ parameters, size, sde_steps, adapter_version, weights_version, masked }, capabilities) {
  const list = [];
  if (adapter_version !== undefined) list.push(`adapter version ${adapter_version}`, `scale ${parameters.lora_scale ?? 1}`);
  if (weights_version) list.push(`weights version ${weights_version}`);
  list.push(size.replace("x", " × "));
  if (masked !== undefined) list.push(masked ? "under a mask" : "no mask");
  if (parameters.num_frames) list.push(`${counted(parameters.num_frames, "frame")} at ${parameters.fps} fps`);
  if (parameters.layers) list.push(counted(parameters.layers, "layer"));
  if (parameters.num_inference_steps) list.push(counted(parameters.num_inference_steps, "step"));
  const solver = parameters.solver ?? capabilities.parameters.solver?.default;
  if (solver) list.push(solver);
  for (const name of SCALES) {
    if (name in parameters) list.push(`${label(name).replace(/^./, (first) => first.toLowerCase())} ${parameters[name]}`);
  }
  if (sde_steps) list.push(`${parameters.sde_type} noise at ${stepRange(sde_steps)}`);
  return list;
}

function stepRange(steps) {
  if (steps.length === 1) return `step ${steps[0]}`;
  const contiguous = steps.at(-1) - steps[0] === steps.length - 1;
  return contiguous ? `steps ${steps[0]}–${steps.at(-1)}` : `steps ${steps.join(", ")}`;
}

function slug(text) {
  const letters = [...text.replace(/[^\p{L}\p{N}]+/gu, "-")];
  return letters.slice(0, SLUG_LENGTH).join("").replace(/^-|-$/g, "");
}

// The start of the names of a request's files: its prompt, and the adapter or else the model.
export function stem(event, prompt) {
  const parts = [slug(prompt), slug(event.model.split("/").at(-1))];
  if (event.adapter_version !== undefined) parts.push(`v${event.adapter_version}`);
  if (event.type.startsWith("image_edit")) parts.push("edit");
  return parts.filter(Boolean).join("_") || "output";
}

// A name for the file of a `completed` event, which no other file of this page has.
export function fileName(event, prompt) {
  const parts = [stem(event, prompt), `seed${event.seed}`];
  if (event.parameters.layers) parts.push(`layer${event.frame + 1}`);
  else if (event.frame !== undefined) parts.push(`frame${String(event.frame + 1).padStart(3, "0")}`);
  const name = uniqueName(`${parts.join("_")}.${event.output_format}`, usedNames);
  usedNames.add(name);
  return name;
}
