// The server's routes. Paths are relative, so that the page works under a proxy's prefix.

const GET_TIMEOUT_MS = 10_000;

export const base = new URL("v1", document.baseURI).href;
export const token = {
  get: () => sessionStorage.getItem("flowtick-token") ?? "",
  set: (value) => sessionStorage.setItem("flowtick-token", value),
};

export class Refusal extends Error {
  constructor({ message, param, code }, status) {
    super(message);
    this.field = param;
    this.status = status;
    // A proxy answers 502 for a server that is down, and an error within a stream has only a code.
    this.isOutage = status === 502 || status === 503 || code === "unavailable";
  }
}

// A number as it was typed. JavaScript's own would round a 63-bit seed.
export class Digits {
  constructor(text) {
    this.text = text;
  }
}

// As JSON; or as Python, given its words for true, false and null.
export function write(value, words = {}) {
  if (value instanceof Digits) return value.text;
  if (Array.isArray(value)) return `[${value.map((item) => write(item, words)).join(", ")}]`;
  if (value && typeof value === "object") {
    return `{${Object.entries(value).map(([key, item]) => `${write(key)}: ${write(item, words)}`).join(", ")}}`;
  }
  if (typeof value !== "string") return words[value] ?? JSON.stringify(value);
  // Characters that a terminal would act on, or that would reorder the line, are escaped too.
  const escape = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(value).replace(/[\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g, escape);
}

async function send(path, options = {}) {
  const headers = { ...options.headers };
  if (token.get()) headers.Authorization = `Bearer ${token.get()}`;
  const response = await fetch(`${base}/${path}`, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Refusal(body.error ?? { message: `The server answered ${response.status}.` }, response.status);
}

export async function get(path) {
  const response = await send(path, { signal: AbortSignal.timeout(GET_TIMEOUT_MS) });
  return response.json();
}

function dataUrl(field, { name, blob }) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Refusal({ param: field, message: `${JSON.stringify(name)} has changed or is gone; choose it again` }));
    reader.readAsDataURL(blob);
  });
}

function keepDigits(key, value, context) {
  const wouldBeRounded = Number.isInteger(value) && !Number.isSafeInteger(value);
  return wouldBeRounded && context ? context.source : value;
}

// A request's events. An edit goes as JSON too: in a form, the browser would change the prompt's line ends.
export async function* stream({ route, fields, files }, delivery, signal) {
  const body = { ...fields, ...delivery, stream: true };
  for (const [name, chosen] of Object.entries(files)) {
    const urls = await Promise.all(chosen.map((file) => dataUrl(name, file)));
    body[name] = name === "image" ? urls : urls[0];
  }
  const headers = { "Content-Type": "application/json" };
  const response = await send(`images/${route}`, { method: "POST", headers, body: write(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = piece.value.split("\n");
    lines[0] = pending + lines[0];
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      const event = JSON.parse(line.slice("data: ".length), keepDigits);
      if (event.error) throw new Refusal(event.error);
      yield event;
    }
  }
}
