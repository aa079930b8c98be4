// The form. It has a control for each parameter that the model takes, and sends only those that are filled in.

import { Digits } from "./api.js";
import { byId, element } from "./dom.js";
import { InputFiles } from "./files.js";
import { SENT_AS, controlOf, label, nameFile, reword } from "./labels.js";

// The controls that are in plain view, in order: each one's section and width. The others are under "More settings".
const IN_VIEW = {
  image: ["input", "whole"],
  mask_image: ["input", "whole"],
  prompt: ["main", "whole"],
  negative_prompt: ["main", "whole"],
  width: ["main", "third"],
  height: ["main", "third"],
  resolution: ["main", "third"],
  layers: ["main", "third"],
  num_frames: ["main", "third"],
  fps: ["main", "third"],
  num_inference_steps: ["main", "third"],
  num_outputs_per_prompt: ["main", "third"],
  seed: ["main", "third"],
  true_cfg_scale: ["main", "third"],
  guidance_scale: ["main", "third"],
  strength: ["main", "third"],
  noise_level: ["rollout", "third"],
  sde_window_size: ["rollout", "third"],
  sde_type: ["rollout", "third"],
  share_initial_noise: ["rollout", "third"],
  sde_branches: ["rollout", "most"],
  adapter: ["adapter", "most"],
  lora_scale: ["adapter", "third"],
};
const HINTS = { mask_image: "white where the image is to change", sde_branches: "at each noisy step" };
const PLACEHOLDERS = {
  seed: "random",
  negative_prompt: "none",
  sde_window_size: "all",
  sde_branches: "none; 2 2 2 is a tree of 8",
  share_initial_noise: "no",
  think: "no",
};
const ROLES_LEFT_OUT = ["token_ids", "token_mask", "delivery"];
const NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?(e[+-]?\d+)?$/i;
const GROUP_SIZE = 8;

let controls = new Map();
let capabilities;
let adapters = [];

const mode = () => byId("request").elements.mode.value;
const typed = (name) => controls.get(name)?.input.value ?? "";
const words = (text) => text.split(/[\s,[\]]+/).filter(Boolean);
const chosenFiles = (name) => controls.get(name)?.files.items ?? [];
const hasImage = () => mode() !== "generate" && chosenFiles("image").length > 0;
const needsImage = () => mode() === "edit" || capabilities.needs_image;
const isRollout = () => mode() === "rollout";

export const takesImages = () => controls.has("image");
export const inPagesWords = (message) => reword(message, (name) => controls.has(name));

// Makes the controls for a model. What was typed or chosen stays, wherever this model has the same control.
export function build(described) {
  capabilities = described;
  const before = controls;
  const focused = document.activeElement.id;
  controls = new Map();
  for (const section of document.querySelectorAll("#request .fields")) section.replaceChildren();
  const parameters = { ...described.parameters, ...fileSettings(described) };
  for (const name of new Set([...Object.keys(IN_VIEW), ...Object.keys(parameters)])) {
    if (parameters[name] && !ROLES_LEFT_OUT.includes(parameters[name].role)) add(name, parameters[name]);
  }
  offerModes();
  offerAdapters(adapters, before.get("adapter")?.input.value);
  for (const [name, { input, files }] of before) {
    const control = controls.get(name);
    if (!control) continue;
    if (files) control.files.set(files.items);
    else control.input.value = input.value;
    if (control.input.selectedIndex === -1) control.input.value = "";
  }
  arrange();
  if (focused) (byId(focused) ?? byId("prompt-input"))?.focus();
}

function fileSettings({ output, output_formats }) {
  return {
    output_format: { type: "string", choices: output_formats, default: output === "clip" ? "mp4" : "png", help: "The format of the files." },
    metadata: { type: "boolean", default: false, help: "Write the prompt and the settings into each file." },
  };
}

function offerModes() {
  const offered = { generate: !capabilities.needs_image, edit: takesImages(), rollout: capabilities.methods.includes("rollout") };
  const radios = [...byId("request").elements.mode];
  for (const radio of radios) radio.parentElement.hidden = !offered[radio.value];
  if (!offered[mode()]) radios.find((radio) => offered[radio.value]).checked = true;
  byId("edit-label").textContent = capabilities.output === "clip" ? "From image" : "Edit";
}

function add(name, parameter) {
  const [section, width] = IN_VIEW[name] ?? ["more", "whole"];
  const most = name === "image" ? (capabilities.max_images ?? Infinity) : 1;
  const files = parameter.type === "file" ? new InputFiles(most) : null;
  const input = files?.input ?? makeInput(name, parameter);
  const error = element("p", { id: `${name}-error`, class: "error", role: "alert" });
  const text = name === "image" && most === 1 ? "Input image" : label(name);
  const caption = element("label", { for: `${name}-input`, title: `${name}: ${parameter.help}` }, text);
  if (name in HINTS) caption.append(element("span", { class: "hint" }, ` ${HINTS[name]}`));
  const field = element("div", { class: `field ${width}` }, caption, files?.node ?? input, error);
  input.id = `${name}-input`;
  input.setAttribute("aria-describedby", error.id);
  files?.chooser.setAttribute("for", input.id);
  field.addEventListener("input", () => setError(name, ""));
  controls.set(name, { parameter, input, files, field, error });
  byId(`${section}-fields`).append(field);
}

// A menu's first option, like an empty box, leaves the default. `arrange` writes its text.
function makeInput(name, { type, list, choices }) {
  if (type === "boolean") return element("select", {}, new Option("", ""), new Option("yes", "true"), new Option("no", "false"));
  if (choices) return element("select", {}, new Option("", ""), ...choices.map((choice) => new Option(choice)));
  if (name === "adapter") return element("select");
  if (name === "prompt") return element("textarea", { rows: 3, dir: "auto" });
  const inputmode = type === "integer" && !list ? "numeric" : "text";
  return element("input", { inputmode, dir: "auto", autocomplete: "off", spellcheck: false });
}

export function offerAdapters(names, chosen = typed("adapter")) {
  adapters = names;
  const control = controls.get("adapter");
  if (!control) return;
  let unset = names.length ? "none" : "none is loaded";
  if (control.parameter.default) unset = `the default: ${control.parameter.default}`;
  const options = [new Option(unset, "")];
  options.push(...names.map((name) => new Option(name, name)));
  // One that was unloaded stays while it is chosen, so that a run says so, and does not use the base model in silence.
  if (chosen && !names.includes(chosen)) options.push(new Option(`${chosen} (not loaded)`, chosen));
  control.input.replaceChildren(...options);
  control.input.value = chosen;
}

// Shows the controls that apply, and in each the value that it takes if it is left empty.
export function arrange() {
  let changed = 0;
  for (const [name, { parameter, input, field, files }] of controls) {
    field.hidden = !applies(name, parameter);
    if (!field.hidden && !(name in IN_VIEW) && input.value) changed++;
    if (files || name === "adapter") continue;
    if (input.options) showMenuDefault(input, placeholder(name, parameter));
    else input.placeholder = placeholder(name, parameter);
  }
  if (takesImages()) controls.get("image").field.classList.toggle("optional", !needsImage());
  byId("more-count").textContent = changed ? `(${changed} set)` : "";
  byId("compare-field").hidden = !typed("adapter");
}

function applies(name, { role }) {
  if (name === "image") return mode() !== "generate";
  if (name === "mask_image" && chosenFiles(name).length) return mode() !== "generate";
  if (name === "mask_image" || name === "strength") return mode() === "edit" || hasImage();
  if (role === "exploring") return isRollout();
  if (role === "weights" && name !== "adapter") return Boolean(typed("adapter") || controls.get("adapter")?.parameter.default);
  return true;
}

function showMenuDefault(select, text) {
  const [unset, ...others] = select.options;
  unset.text = text || "default";
  for (const option of others) option.hidden = option.text === text && !option.selected;
}

function placeholder(name, parameter) {
  if (name === "prompt") return capabilities.needs_prompt ? "Describe what to make" : "Optional: the model can describe the image";
  const edits = mode() === "edit" || hasImage();
  // The server works these out from the files.
  if (edits && (name === "width" || name === "height")) return "auto";
  if (name === "num_outputs_per_prompt" && (typed("seeds") || (isRollout() && typed("sde_branches")))) return "auto";
  const values = { [name]: parameter.default };
  if (edits) Object.assign(values, capabilities.edit_defaults);
  if (edits && chosenFiles("mask_image").length) Object.assign(values, capabilities.mask_defaults);
  if (isRollout()) Object.assign(values, capabilities.rollout_defaults);
  if (!hasNegativePrompt()) Object.assign(values, capabilities.unguided_defaults);
  const value = pageDefaults()[name] ?? values[name];
  if (value === null) return PLACEHOLDERS[name] ?? "";
  if (name === "negative_prompt" && !value.trim()) return "blank";
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (parameter.type === "object") return JSON.stringify(value);
  return [value].flat().join(" ");
}

// Typed, or by default. Without one, a request runs unguided.
function hasNegativePrompt() {
  const defaults = { negative_prompt: capabilities.parameters.negative_prompt?.default, ...(isRollout() && capabilities.rollout_defaults) };
  return Boolean(typed("negative_prompt")) || typeof defaults.negative_prompt === "string";
}

// What the page sends for an empty control, where the server's default would not do.
function pageDefaults() {
  const values = {};
  if (capabilities.output === "clip") values.output_format = "mp4";
  if (!isRollout()) return values;
  values.logprobs = true;
  const levels = words(typed("sde_branches")).length;
  if (levels && !typed("sde_steps")) values.sde_window_size = levels;
  if (!levels && !typed("seeds")) values.num_outputs_per_prompt = GROUP_SIZE;
  return values;
}

export function editFile(item) {
  byId("request").elements.mode.value = "edit";
  controls.get("mask_image")?.files.set([]); // it was drawn for another image
  controls.get("image").files.set([item]);
  controls.get("prompt").input.focus();
}

// What cannot be read as its type is sent as it was typed, for the server to say what is wrong with it.
function parse(text, { type, list }) {
  const number = (word) => {
    // JSON has no 007, +1, .5 or 5.
    const digits = word.replace(/^\+(?=[\d.])/, "").replace(/^(-?)0+(?=\d)/, "$1").replace(/^(-?)\./, "$10.").replace(/(?<=\d)\.$/, "");
    return NUMBER.test(digits) ? new Digits(digits) : word;
  };
  if (type === "string") return text;
  if (type === "boolean") return text === "true";
  if (type === "object") {
    try {
      return JSON.parse(text);
    } catch {
      return text;
    }
  }
  return list ? words(text).map(number) : number(text.trim());
}

// What the form lacks before it can run, as an error; or nothing.
export function missing() {
  if (needsImage() && !hasImage()) return { field: "image", message: "Choose an image first." };
  if (capabilities.needs_prompt && !typed("prompt")) return { field: "prompt", message: "Write a prompt first." };
}

// One request; or, to compare, the base model's and the adapter's.
export function requests() {
  const values = { prompt: "" };
  const files = {};
  for (const [name, control] of controls) {
    if (control.field.hidden) continue;
    if (control.files?.items.length) files[name] = control.files.items;
    else if (control.input.value !== "") values[name] = parse(control.input.value, control.parameter);
  }
  for (const [name, value] of Object.entries(pageDefaults())) values[name] ??= value;
  // Only a mask that the user chose marks a part, as in Python.
  if (files.image && !files.mask_image && controls.has("mask_image")) values.alpha_mask = false;
  // Drawn here, so that a comparison shares it and the code repeats it.
  if (!values.seeds) values.seed ??= Math.floor(Math.random() * 2 ** 31);
  const request = (entries) => ({
    route: files.image ? "edits" : "generations",
    fields: Object.fromEntries(entries.map(([name, value]) => [SENT_AS[name] ?? name, value])),
    files,
  });
  const all = Object.entries(values);
  if (!values.adapter || !byId("compare").checked) return [request(all)];
  const base = request(all.filter(([name]) => controls.get(name)?.parameter.role !== "weights"));
  // A request that names no adapter would get the server's default one.
  if (controls.get("adapter").parameter.default) base.fields.adapter = "";
  return [base, request(all)];
}

function setError(name, message) {
  const { input, error } = controls.get(name);
  error.textContent = message;
  if (message) input.setAttribute("aria-invalid", "true");
  else input.removeAttribute("aria-invalid");
}

export function clearErrors() {
  for (const name of controls.keys()) setError(name, "");
  byId("request-error").textContent = "";
}

// `files` are those of the request that failed.
export function showError({ field, message, status }, files = {}) {
  const name = controlOf(field);
  const control = controls.get(name);
  if (!control || control.field.hidden) {
    byId("request-error").textContent = inPagesWords(message);
    return;
  }
  let text = inPagesWords(message.replace(`${field}: `, ""));
  if (name in files) text = nameFile(text, files[name]);
  if (name === "adapter" && status === 404) text = "This adapter is no longer loaded; load it again, or choose another.";
  setError(name, text);
  if (byId("more").contains(control.input)) byId("more").open = true;
  control.input.focus();
}
