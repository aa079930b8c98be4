// The form. It has a control for each parameter that the model takes, and sends only those that are filled in.

import { Digits } from "./api.js";
import { byId, element } from "./dom.js";

// The parameters that are in plain view: a label, a width, and the one mode that shows it.
const SHOWN = {
  prompt: ["Prompt", "whole"],
  negative_prompt: ["Negative prompt", "whole"],
  width: ["Width", "third"],
  height: ["Height", "third"],
  num_inference_steps: ["Steps", "third"],
  n: ["Pictures", "third"],
  seed: ["Seed", "third"],
  true_cfg_scale: ["True CFG", "third"],
  guidance_scale: ["Guidance", "third"],
  image: ["Picture to edit", "whole", "edit"],
  mask_image: ["Mask, white where the picture is to change", "whole", "edit"],
  strength: ["Strength", "third", "edit"],
  noise_level: ["Noise level", "third", "rollout"],
  sde_window_size: ["Noisy steps", "third", "rollout"],
  sde_type: ["SDE", "third", "rollout"],
  share_initial_noise: ["Same start", "third", "rollout"],
  sde_branches: ["Branches at each noisy step", "most", "rollout"],
  model: ["Adapter", "most"],
  lora_scale: ["Scale", "third"],
};
const PLACEHOLDERS = { prompt: "What to draw", seed: "random", negative_prompt: "none", sde_window_size: "all", sde_branches: "none; 2 2 2 is a tree of 8" };
const LEFT_OUT = ["token_ids", "token_mask", "delivery"];
const NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?(e[+-]?\d+)?$/i;
const GROUP_SIZE = 8;

const controls = new Map();
let capabilities;

export const mode = () => byId("request").elements.mode.value;

export function build(described) {
  capabilities = described;
  const { num_outputs_per_prompt: n, adapter, ...others } = described.parameters;
  const model = adapter && { type: "string", choices: [], help: "A LoRA that `flowtick adapter load` has loaded." };
  const parameters = { ...others, n, model };
  for (const name of new Set([...Object.keys(SHOWN), ...Object.keys(parameters)])) {
    if (parameters[name] && !LEFT_OUT.includes(parameters[name].role)) add(name, parameters[name]);
  }
  byId("adapter-fields").append(byId("compare-field"));
  const offered = {
    generate: !described.needs_image,
    edit: "image" in parameters,
    rollout: described.methods.includes("rollout") && !described.needs_image,
  };
  const radios = [...byId("request").elements.mode];
  for (const radio of radios) radio.parentElement.hidden = !offered[radio.value];
  radios.find((radio) => offered[radio.value]).checked = true;
  byId("request").addEventListener("change", arrange);
  arrange();
}

function add(name, parameter) {
  const [label, width = "half", only = parameter.role === "exploring" ? "rollout" : null] = SHOWN[name] ?? [name];
  const input = makeInput(name, parameter);
  const error = element("p", { id: `${name}-error`, class: "error", role: "alert" });
  const caption = element("label", { for: `${name}-input`, title: `${name}: ${parameter.help}` }, label);
  const field = element("div", { class: `field ${width}` }, caption, input, error);
  input.id = `${name}-input`;
  input.setAttribute("aria-describedby", error.id);
  input.addEventListener("input", () => setError(name, ""));
  if (parameter.type === "file") input.after(thumbnails(input));
  controls.set(name, { parameter, input, field, error, only });
  let group = only ? "mode" : "main";
  if (name === "model" || name === "lora_scale") group = "adapter";
  byId(`${name in SHOWN ? group : "more"}-fields`).append(field);
}

function makeInput(name, { type, list, choices, default: preset }) {
  if (type === "file") {
    return Object.assign(element("input", { type, accept: "image/png,image/jpeg,image/webp" }), { multiple: list });
  }
  if (type === "boolean") {
    const unset = preset === null ? "default" : preset ? "yes" : "no";
    const others = [new Option("yes", "true"), new Option("no", "false")].filter((option) => option.text !== unset);
    return element("select", {}, new Option(unset, ""), ...others);
  }
  if (choices) {
    const others = choices.filter((choice) => choice !== preset).map((choice) => new Option(choice));
    return element("select", {}, new Option(preset ?? "default", ""), ...others);
  }
  const written = type === "object" ? JSON.stringify(preset ?? {}) : [preset ?? []].flat().join(" ");
  const placeholder = written || (PLACEHOLDERS[name] ?? "");
  if (name === "prompt") return element("textarea", { rows: 3, dir: "auto", placeholder });
  const inputmode = type === "integer" && !list ? "numeric" : "text";
  return element("input", { placeholder, inputmode, dir: "auto", autocomplete: "off", spellcheck: false });
}

function thumbnails(input) {
  const strip = element("div", { class: "thumbnails" });
  const clear = element("button", { type: "button" }, "Remove");
  clear.addEventListener("click", () => {
    input.value = "";
    input.dispatchEvent(new Event("change"));
    input.focus();
  });
  input.addEventListener("change", () => {
    for (const old of strip.querySelectorAll("img")) URL.revokeObjectURL(old.src);
    const pictures = [...input.files].map((file) => element("img", { src: URL.createObjectURL(file), alt: file.name }));
    strip.replaceChildren(...pictures, ...(pictures.length ? [clear] : []));
  });
  return strip;
}

function arrange() {
  for (const { field, only } of controls.values()) field.hidden = Boolean(only) && only !== mode();
  for (const [name, preset] of Object.entries(capabilities.edit_defaults)) {
    const control = controls.get(name);
    if (control) control.input.placeholder = mode() === "edit" ? preset : (control.parameter.default ?? "");
  }
  const adapter = controls.get("model")?.input.value;
  byId("compare-field").hidden = !adapter;
  if (controls.has("lora_scale")) controls.get("lora_scale").field.hidden = !adapter;
  if (controls.has("n")) controls.get("n").input.placeholder = mode() === "rollout" ? GROUP_SIZE : 1;
}

export function offerAdapters(names) {
  const select = controls.get("model")?.input;
  if (!select) return;
  // One that was unloaded stays while it is chosen, so that a run says so, and does not use the base model in silence.
  const chosen = select.value;
  const options = [...new Set([...names, chosen])].filter(Boolean).map((name) => new Option(name, name));
  select.replaceChildren(new Option(options.length ? "none" : "none is loaded", ""), ...options);
  select.value = chosen;
}

export function editPicture(file) {
  const transfer = new DataTransfer();
  transfer.items.add(file);
  const { input } = controls.get("image");
  byId("request").elements.mode.value = "edit";
  input.files = transfer.files;
  input.dispatchEvent(new Event("change", { bubbles: true }));
  controls.get("prompt").input.focus();
}

// What cannot be read as its type is sent as it was typed, for the server to say what is wrong with it.
function parse(text, { type, list }) {
  const number = (word) => {
    const digits = word.replace(/^(-?)\./, "$10.");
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
  const words = list ? text.split(/[\s,[\]]+/).filter(Boolean) : [text.trim()];
  return words.length === 1 ? number(words[0]) : words.map(number);
}

// One request; or, to compare, the base model's and the adapter's.
export function requests() {
  const fields = {};
  const files = {};
  for (const [name, { parameter, input, field }] of controls) {
    if (field.hidden) continue;
    if (input.files?.length) files[name] = [...input.files];
    else if (input.value !== "") fields[name] = parse(input.value, parameter);
  }
  // Drawn here, so that a comparison shares it and the code repeats it.
  if (!fields.seeds) fields.seed ??= Math.floor(Math.random() * 2 ** 31);
  if (mode() === "rollout") {
    fields.logprobs ??= true;
    if (!fields.seeds && !fields.sde_branches) fields.n ??= GROUP_SIZE;
  }
  const route = mode() === "edit" ? "edits" : "generations";
  const { model, lora_scale, ...plain } = fields;
  const base = { title: capabilities.model, route, fields: plain, files };
  if (!model) return [base];
  const adapted = { title: `+ ${model}`, route, fields, files };
  return byId("compare").checked ? [base, adapted] : [adapted];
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

export function showError({ field, message }) {
  const name = field === "num_outputs_per_prompt" ? "n" : field;
  const control = controls.get(name);
  if (!control || control.field.hidden) {
    byId("request-error").textContent = message;
    return;
  }
  setError(name, message.replace(`${field}: `, ""));
  if (byId("more").contains(control.input)) byId("more").open = true;
  control.input.focus();
}
