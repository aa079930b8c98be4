// Connects to the server, and runs what the form asks for.

import * as api from "./api.js";
import * as controls from "./controls.js";
import { byId } from "./dom.js";
import { Group } from "./group.js";
import * as snippets from "./snippets.js";

// Each costs a pass of the VAE for every picture.
const PREVIEWS = 6;
const UNREACHABLE = "The server cannot be reached, or broke off. Check that it is running, and try again.";

let capabilities;
let running;
let shown = [];

async function connect() {
  try {
    capabilities = await api.get("capabilities");
  } catch (error) {
    const needsToken = error.status === 401 || Boolean(api.token.get());
    byId("gate").hidden = false;
    byId("token-field").hidden = !needsToken;
    byId("gate-error").textContent = error.status !== 401 ? explain(error).message : api.token.get() && "That is not its token.";
    byId("token").focus();
    return;
  }
  if (!document.querySelector("main").hidden) return;
  byId("gate").hidden = true;
  byId("model").textContent = capabilities.model;
  byId("pipeline").textContent = `${capabilities.pipeline} · ${capabilities.dtype}`;
  byId("description").textContent = capabilities.description;
  controls.build(capabilities);
  document.querySelector("main").hidden = false;
  byId("prompt-input")?.focus();
  addEventListener("focus", listAdapters);
  await listAdapters();
}

async function listAdapters() {
  // If the server is away, the next run says so.
  const models = await api.get("models").catch(() => null);
  if (models) controls.offerAdapters(models.data.filter((model) => model.parent).map((model) => model.id));
}

const explain = (error) => (error instanceof api.Refusal ? error : { message: UNREACHABLE });

function delivery(fields) {
  if (!("preview_every" in capabilities.parameters)) return { progress: true };
  const steps = Number(fields.num_inference_steps?.text) || capabilities.parameters.num_inference_steps?.default;
  return { progress: true, preview_every: Math.min(Math.max(Math.ceil(steps / PREVIEWS), 1), 100) || 1 };
}

async function run() {
  running?.abort();
  const own = new AbortController();
  running = own;
  controls.clearErrors();
  byId("stop").hidden = false;
  const requests = controls.requests();
  const groups = requests.map((request) => new Group(request, "image" in capabilities.parameters && controls.editPicture));
  const follow = async (request, index) => {
    for await (const event of api.stream(request, delivery(request.fields), own.signal)) {
      // The last results stay until the server has taken the request.
      if (!groups[index].node.isConnected) show(requests, groups);
      groups[index].take(event);
    }
    if (!groups[index].finished) throw new Error(UNREACHABLE);
  };
  try {
    await Promise.all(requests.map(follow));
  } catch (error) {
    for (const group of groups.filter((group) => !group.finished)) group.end(own.signal.aborted ? "Stopped" : "Failed");
    if (!own.signal.aborted) controls.showError(explain(error));
    own.abort();
  }
  if (running !== own) return;
  if (document.activeElement === byId("stop")) byId("run").focus();
  byId("stop").hidden = true;
  await listAdapters();
}

function show(requests, groups) {
  const { n, seeds, sde_branches } = requests[0].fields;
  const single = String(n?.text ?? n ?? 1) === "1" && !seeds && !sde_branches;
  byId("results").classList.toggle("pair", groups.length === 2 && single);
  byId("results").replaceChildren(...groups.map((group) => group.node));
  shown = requests;
  showCode();
  // On a narrow screen the results are below the form.
  if (byId("results").offsetTop > byId("request").offsetTop) byId("results").scrollIntoView();
}

function showCode() {
  byId("repeat").hidden = false;
  byId("code").textContent = snippets[byId("languages").querySelector(":checked").value](shown);
  byId("copy").textContent = "Copy";
}

async function copyCode() {
  // A page that is neither on loopback nor under TLS has no clipboard; the selection is then the user's to copy.
  getSelection().selectAllChildren(byId("code"));
  const copied = await navigator.clipboard?.writeText(byId("code").textContent).then(() => true, () => false);
  byId("copy").textContent = copied ? "Copied" : "Selected";
}

byId("gate").addEventListener("submit", (event) => {
  event.preventDefault();
  // A token is printable ASCII, and a header could not hold much else.
  api.token.set(byId("token").value.trim().replace(/[^!-~]/g, "?"));
  connect();
});
byId("request").addEventListener("submit", (event) => {
  event.preventDefault();
  run();
});
addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && capabilities) {
    event.preventDefault();
    run();
  }
  if (event.key === "Escape") running?.abort();
});
byId("stop").addEventListener("click", () => running.abort());
byId("languages").addEventListener("change", showCode);
byId("copy").addEventListener("click", copyCode);
connect();
