// The page's words for the API's fields, in its controls and in the server's messages.

const LABELS = {
  prompt: "Prompt",
  negative_prompt: "Negative prompt",
  image: "Input images",
  mask_image: "Mask",
  strength: "Strength",
  width: "Width",
  height: "Height",
  resolution: "Resolution",
  layers: "Layers",
  num_frames: "Frames",
  fps: "Frame rate",
  num_inference_steps: "Steps",
  num_outputs_per_prompt: "Outputs",
  seed: "Seed",
  true_cfg_scale: "True CFG",
  guidance_scale: "Guidance",
  guidance_scale_2: "Low-noise guidance",
  stg_scale: "Spatio-temporal guidance",
  spatio_temporal_guidance_blocks: "Its blocks",
  modality_scale: "Modality guidance",
  guidance_rescale: "Rescale",
  audio_guidance_scale: "Sound: guidance",
  audio_stg_scale: "Sound: spatio-temporal guidance",
  audio_modality_scale: "Sound: modality guidance",
  audio_guidance_rescale: "Sound: rescale",
  img_cfg_scale: "Image guidance",
  cfg_normalize: "Normalize CFG",
  noise_level: "Noise level",
  sde_type: "SDE",
  sde_window_size: "Noisy steps",
  sde_window_range: "Window range",
  sde_steps: "Exact noisy steps",
  sde_branches: "Branches",
  share_initial_noise: "Same start",
  logprobs: "Log-probs",
  include_logprob_normalizer: "Log-prob constant",
  adapter: "Adapter",
  lora_scale: "Scale",
  use_en_prompt: "English caption",
  output_format: "File format",
  metadata: "Settings in the file",
};
// The fields that the page sends under OpenAI's names.
export const SENT_AS = { num_outputs_per_prompt: "n", adapter: "model" };

export function label(name) {
  return LABELS[name] ?? name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
}

// The control that a field of an error belongs to.
export function controlOf(field) {
  return Object.keys(SENT_AS).find((name) => SENT_AS[name] === field) ?? field;
}

// What the user typed, which the server quotes; and then the three ways in which a message names a field.
const QUOTED = /(?<!\w)'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"/;
const ASSIGNED = /\b(\w+)=(""|True|False)/;
const TICKED = /`(\w+)`/;
const UNDERSCORED = /\b([a-z]+(?:_[a-z0-9]+)+)\b/;
const NAME_OR_QUOTE = new RegExp([QUOTED, ASSIGNED, TICKED, UNDERSCORED].map((pattern) => pattern.source).join("|"), "g");
const VALUES = { '""': "a space", True: "yes", False: "no" };

// A server's message with the labels of the controls in place of the fields' names. `isControl` tests a name.
export function reword(message, isControl) {
  return message.replace(NAME_OR_QUOTE, (whole, assigned, value, ticked, underscored) => {
    const name = assigned ?? ticked ?? underscored;
    if (!name || !isControl(name)) return whole;
    return assigned ? `${VALUES[value]} for “${label(name)}”` : `“${label(name)}”`;
  });
}

// A server's message about uploaded files, with the name of the file at fault. The server counts them from 0.
export function nameFile(message, files) {
  const numbered = message.match(/^(?:number|image) (\d+) /);
  const file = files.length === 1 ? files[0] : files[numbered?.[1]];
  if (!file) return message;
  const subject = /^(?:(?:number|image) \d+|image|the file) /;
  return subject.test(message) ? message.replace(subject, () => `${file.name} `) : `${file.name}: ${message}`;
}
