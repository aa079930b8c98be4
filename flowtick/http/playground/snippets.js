// The curl and the Python that repeat a run, and write its files. The token is read from the environment, never shown.

import { base, token, write } from "./api.js";

const PYTHON_WORDS = { true: "True", false: "False", null: "None" };
// What the SDK has keywords for; the rest goes in extra_body.
const SDK_KEYWORDS = ["model", "prompt", "n", "output_format"];
const REPLY = "flowtick-reply.json";

const shell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const literal = (value) => write(value, PYTHON_WORDS);

// The groups whose requests the code must send, in order, and the input files that it must find.
// An input that is an earlier result is made again, if the same model and weights can still make it.
export function plan(shown) {
  const groups = new Set();
  const needed = new Set();
  const weights = (group) => `${group.capabilities.fingerprint} ${group.files[0].event.weights_version}`;
  const visit = (group) => {
    for (const file of Object.values(group.request.files).flat()) {
      if (file.group && weights(file.group) === weights(group)) visit(file.group);
      else needed.add(file);
    }
    groups.add(group);
  };
  shown.forEach(visit);
  return { groups: [...groups], needed: [...needed] };
}

export function curl(groups) {
  const commands = groups.map(({ request, files }) => {
    const words = [`curl -sS ${shell(`${base}/images/${request.route}`)} -o ${REPLY}`];
    // Through a pipe, since other users can read curl's command line.
    if (token.get()) words[0] = `printf 'Authorization: Bearer %s' "$FLOWTICK_TOKEN" |\n${words[0]} -H @-`;
    if (request.route === "edits") words.push(...formWords(request));
    else words.push("-H 'Content-Type: application/json'", `-d ${shell(write(request.fields))}`);
    const saves = files.map(({ name }, index) => `jq -r '.data[${index}].b64_json' ${REPLY} | base64 -d > ${shell(name)}`);
    // The check prints the server's message if the request was refused, and no file is then written.
    const check = `jq '.error.message // empty | halt_error' ${REPLY}`;
    return [words.join(" \\\n  "), check, ...saves].join(" &&\n");
  });
  return commands.join("\n\n");
}

function formWords({ fields, files }) {
  const words = [];
  for (const [name, value] of Object.entries(fields)) {
    words.push(`--form-string ${shell(`${name}=${typeof value === "string" ? value : write(value)}`)}`);
  }
  for (const [name, chosen] of Object.entries(files)) {
    words.push(...chosen.map((file) => `-F ${shell(`${name}=@"${file.name.replace(/["\\]/g, "\\$&")}"`)}`));
  }
  return words;
}

export function python(groups) {
  const key = token.get() ? 'os.environ.get("FLOWTICK_TOKEN", "none")' : '"none"';
  const imports = ["import base64", ...(token.get() ? ["import os"] : []), "from pathlib import Path"];
  const client = `client = OpenAI(base_url=${literal(base)}, api_key=${key}, timeout=None)`;
  const calls = groups.map(({ request, files }) =>
    [
      `reply = client.images.${request.route === "edits" ? "edit" : "generate"}(`,
      ...pythonArguments(request).map((line) => `    ${line},`),
      ")",
      `names = ${literal(files.map((file) => file.name))}`,
      "for name, output in zip(names, reply.data):",
      "    Path(name).write_bytes(base64.b64decode(output.b64_json))",
    ].join("\n"),
  );
  return [imports.join("\n"), "from openai import OpenAI", client, ...calls].join("\n\n");
}

function pythonArguments({ route, fields, files }) {
  const path = (file) => `Path(${literal(file.name)})`;
  const lines = [];
  const extra = [];
  for (const [name, value] of Object.entries(fields)) {
    // The SDK sends an edit as a form, in which an object keeps its types only as JSON.
    const sent = route === "edits" && value?.constructor === Object ? write(value) : value;
    if (SDK_KEYWORDS.includes(name)) lines.push(`${name}=${literal(sent)}`);
    // It leaves an empty string out of a form, so that goes as JSON too.
    else if (route === "edits" && value === "") extra.push(`"extra_body": ${literal(write({ [name]: value }))}`);
    else extra.push(`${literal(name)}: ${literal(sent)}`);
  }
  if (files.image) lines.push(`image=[${files.image.map(path).join(", ")}]`);
  if (files.mask_image) extra.push(`"mask_image": "data:;base64," + base64.b64encode(${path(files.mask_image[0])}.read_bytes()).decode()`);
  return [...lines, `extra_body={${extra.join(", ")}}`];
}
