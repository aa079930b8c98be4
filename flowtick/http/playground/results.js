// The results: the run in progress, above the last one that finished; the recent runs; and the code that repeats one.

import { button, byId, element, saveLink } from "./dom.js";
import { dataUrl } from "./outputs.js";
import * as snippets from "./snippets.js";

const RECENT_RUNS = 20;

// The runs that gave a result, the oldest first, and each one's button.
const recent = new Map();
let shown;

const finished = (run) => run.groups.filter((group) => group.finished);

export function showLive(run) {
  if (run.node.isConnected) return;
  byId("live").replaceChildren(run.node);
  // On a narrow screen the results are below the form.
  const below = byId("results").offsetTop > byId("request").offsetTop;
  byId("results").scrollIntoView({ block: below ? "start" : "nearest" });
}

export function dropLive(run) {
  run.node.remove();
}

export function keep(run) {
  const [group] = finished(run).slice(-1);
  const text = group.request.fields.prompt || group.title.textContent;
  const chooser = button(thumbnail(group.files[0]), () => show(run), { title: text });
  chooser.append(element("bdi", {}, text));
  recent.set(run, chooser);
  byId("runs").prepend(chooser);
  if (recent.size > RECENT_RUNS) forget(recent.keys().next().value);
  byId("history").hidden = recent.size < 2;
  show(run);
}

function thumbnail({ event, blob }) {
  if (event.media_type !== "video/mp4") return element("img", { src: dataUrl(event), alt: "" });
  return element("video", { src: URL.createObjectURL(blob), preload: "auto", playsinline: "", "aria-hidden": "true" });
}

function forget(run) {
  const chooser = recent.get(run);
  chooser.remove();
  recent.delete(run);
  for (const node of [run.node, chooser]) {
    for (const video of node.querySelectorAll("video")) URL.revokeObjectURL(video.src);
  }
}

function show(run) {
  shown = run;
  byId("shown").replaceChildren(run.node);
  for (const [other, chooser] of recent) chooser.setAttribute("aria-pressed", other === run);
  showCode();
}

export function showCode() {
  const { groups, needed } = snippets.plan(finished(shown));
  const language = byId("languages").querySelector(":checked").value;
  byId("code").textContent = snippets[language](groups);
  const links = needed.flatMap((file) => [", ", element("bdi", {}, saveLink(file.name, file))]).slice(1);
  byId("needs").replaceChildren(...(links.length ? ["Run it in the folder that holds ", ...links, "."] : []));
  byId("copy").textContent = "Copy";
  byId("repeat").hidden = false;
}

export async function copyCode() {
  // A page that is neither on loopback nor under TLS has no clipboard; the selection is then the user's to copy.
  getSelection().selectAllChildren(byId("code"));
  const copied = await navigator.clipboard?.writeText(byId("code").textContent).then(() => true, () => false);
  byId("copy").textContent = copied ? "Copied" : "Selected";
}
