// Follows the server, which may restart with another model or token, and runs what the form asks for.

import * as api from "./api.js";
import * as controls from "./controls.js";
import { byId } from "./dom.js";
import * as results from "./results.js";
import { Run } from "./run.js";

const POLL_MS = 1000;
const UNREACHABLE = "The server cannot be reached. This page will reconnect by itself.";

let capabilities;
let adapters;
let running;
let latest;
// The token that the server last refused. The box for a token is not disturbed while it stays the same.
let refusedToken = null;

// Brings the page up to date with the server.
async function follow() {
  const offered = api.token.get();
  try {
    const status = await api.get("status");
    const wasAtGate = closeGate();
    showStatus(status);
    // A gateway that has just started cannot describe its model until a denoiser is up.
    if (!status.down.includes("denoiser")) showModel(await api.get("capabilities"), status);
    if (wasAtGate) byId("prompt-input")?.focus();
  } catch (error) {
    if (error.status === 401 && offered === api.token.get()) openGate(offered);
    else if (error.status !== 401) setNotice(error.status === 403 ? error.message : UNREACHABLE);
  }
}

async function keepFollowing() {
  if (!document.hidden) await follow();
  setTimeout(keepFollowing, POLL_MS);
}

// Only on a change, so that a selection stays and a screen reader does not repeat it.
function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

const setNotice = (text) => setText("notice", text);

function showStatus({ asleep, down, adapters: names }) {
  if (asleep) setNotice("The model is asleep, and takes no requests until a client wakes it.");
  else if (down.length) setNotice(`The ${down.join(" and the ")} ${down.length > 1 ? "are" : "is"} down. Requests wait for a restart.`);
  else setNotice("");
  if (!asleep && !down.length) latest?.forgetOutage();
  for (const group of running?.groups ?? []) group.waitFor(down);
  // Only on a change, since it would close the menu.
  if (JSON.stringify(names) !== JSON.stringify(adapters)) controls.offerAdapters(names);
  adapters = names;
}

function showModel(described, { base_version }) {
  const details = [described.pipeline, described.dtype];
  if (base_version) details.push(`weights updated at version ${base_version}`);
  setText("pipeline", details.join(" · "));
  if (JSON.stringify(described) === JSON.stringify(capabilities)) return;
  const first = !capabilities;
  capabilities = described;
  document.title = `${described.model} · flowtick`;
  byId("model").textContent = described.model;
  byId("description").textContent = described.description;
  controls.build(described);
  controls.clearErrors();
  document.querySelector("main").hidden = false;
  if (first) byId("prompt-input")?.focus();
}

function openGate(offered) {
  setNotice("");
  if (offered === refusedToken) return;
  const asked = !byId("gate").hidden;
  refusedToken = offered;
  byId("gate").hidden = false;
  if (asked) byId("gate-error").textContent = "That is not its token.";
  else byId("gate-error").textContent = offered ? "Its token has changed." : "";
  byId("token").select();
}

// Returns whether it was open.
function closeGate() {
  if (byId("gate").hidden) return false;
  refusedToken = null;
  byId("gate").hidden = true;
  byId("token").value = "";
  controls.clearErrors();
  return true;
}

async function run() {
  latest = null;
  controls.clearErrors();
  const lack = controls.missing();
  if (lack) {
    controls.showError(lack);
    return;
  }
  running?.stop();
  const own = new Run(capabilities);
  running = own;
  latest = own;
  byId("stop").hidden = false;
  await own.start();
  if (running !== own) return;
  running = null;
  if (document.activeElement === byId("stop")) byId("run").focus();
  byId("stop").hidden = true;
}

byId("gate").addEventListener("submit", (event) => {
  event.preventDefault();
  // A token is printable ASCII, and a header could not hold much else.
  api.token.set(byId("token").value.trim().replace(/[^!-~]/g, "?"));
  refusedToken = null;
  follow();
});
byId("request").addEventListener("submit", (event) => {
  event.preventDefault();
  run();
});
byId("request").addEventListener("input", controls.arrange);
addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && capabilities) {
    event.preventDefault();
    run();
  }
  if (event.key === "Escape") running?.stop();
});
byId("stop").addEventListener("click", () => running?.stop());
byId("languages").addEventListener("change", results.showCode);
byId("copy").addEventListener("click", results.copyCode);
keepFollowing();
