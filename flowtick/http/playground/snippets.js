// The curl and the Python that repeat a run's requests. The token is read from the environment, never shown.

import { base, token, write } from "./api.js";

const PYTHON_WORDS = { true: "True", false: "False", null: "None" };
// What the SDK has keywords for; the rest goes in extra_body.
const SDK_KEYWORDS = ["model", "prompt", "n"];

const shell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const literal = (value) => write(value, PYTHON_WORDS);

export function curl(requests) {
  const commands = requests.map(({ route, fields, files }) => {
    const words = [`curl ${shell(`${base}/images/${route}`)}`];
    if (token.get()) words.push('-H "Authorization: Bearer $FLOWTICK_TOKEN"');
    if (route === "generations") {
      words.push("-H 'Content-Type: application/json'", `-d ${shell(write(fields))}`);
    } else {
      for (const [name, value] of Object.entries(fields)) {
        words.push(`--form-string ${shell(`${name}=${typeof value === "string" ? value : write(value)}`)}`);
      }
      for (const [name, chosen] of Object.entries(files)) {
        words.push(...chosen.map((file) => `-F ${shell(`${name}=@"${file.name.replace(/["\\]/g, "\\$&")}"`)}`));
      }
    }
    return words.join(" \\\n  ");
  });
  return commands.join("\n\n");
}

export function python(requests) {
  const key = token.get() ? 'os.environ["FLOWTICK_TOKEN"]' : '"none"';
  const imports = ["import base64", ...(token.get() ? ["import os"] : []), "from pathlib import Path"];
  const start = `${imports.join("\n")}\n\nfrom openai import OpenAI\n\nclient = OpenAI(base_url=${literal(base)}, api_key=${key})`;
  const calls = requests.map(({ route, fields, files }) => {
    const lines = SDK_KEYWORDS.filter((name) => name in fields).map((name) => `${name}=${literal(fields[name])}`);
    const extra = Object.entries(fields).filter(([name]) => !SDK_KEYWORDS.includes(name));
    const members = extra.map(([name, value]) => `${literal(name)}: ${literal(value)}`);
    const path = (file) => `Path(${literal(file.name)})`;
    if (files.image) lines.push(`image=[${files.image.map(path).join(", ")}]`);
    if (files.mask_image) {
      members.push(`"mask_image": "data:;base64," + base64.b64encode(${path(files.mask_image[0])}.read_bytes()).decode()`);
    }
    lines.push(`extra_body={${members.join(", ")}}`);
    return [
      `result = client.images.${route === "edits" ? "edit" : "generate"}(`,
      ...lines.map((line) => `    ${line},`),
      ")",
      "for index, picture in enumerate(result.data):",
      `    Path(f"${fields.model ? "adapter" : "base"}-{index}.png").write_bytes(base64.b64decode(picture.b64_json))`,
    ].join("\n");
  });
  return [start, ...calls].join("\n\n");
}
