// One request on the page: what it is waiting for, its previews, and then its outputs.

import { editFile, inPagesWords, takesImages } from "./controls.js";
import { element } from "./dom.js";
import { facts, fileName, stem, title } from "./facts.js";
import { nameFile } from "./labels.js";
import { movesTable } from "./moves.js";
import { dataUrl, frame, output } from "./outputs.js";

const WAITING = "Waiting for the server…";
// A request that has reached a denoiser no longer needs these stages.
const EARLY_STAGES = ["encoder", "thinker"];

export class Group {
  // {event, name, blob, group} for each file, in the reply's order.
  files = [];
  // Whether the server has taken the request, and whether all its outputs are shown.
  accepted = false;
  finished = false;
  #ended = false;
  #atDenoiser = false;
  #restarted = false;
  #began = performance.now();

  constructor(request, capabilities) {
    this.request = request;
    this.capabilities = capabilities;
    this.title = element("bdi", {}, title(capabilities.model, request.fields.model));
    this.status = element("span", { class: "status", role: "status" }, WAITING);
    this.progress = element("progress", { max: 1, value: 0, "aria-label": "Progress" });
    this.outputs = element("div", { class: "outputs" });
    const bar = element("div", { class: "bar" }, element("h2", {}, this.title), this.status);
    this.node = element("div", { class: "group" }, bar, this.progress, this.outputs);
  }

  take(event) {
    this.accepted = true;
    const kind = event.type.split(".")[1];
    if (kind === "progress") this.#advance(event);
    if (kind === "partial_image") this.#preview(event);
    if (kind === "completed") this.#keep(event);
  }

  // `down` names the stages that have no healthy replica.
  waitFor(down) {
    if (this.#ended) return;
    const needed = down.filter((stage) => !(this.#atDenoiser && EARLY_STAGES.includes(stage)));
    if (needed.length) this.status.textContent = `Waiting for the ${needed.join(" and the ")} to restart…`;
    else if (this.status.textContent.startsWith("Waiting")) this.status.textContent = WAITING;
  }

  end(text) {
    if (this.#ended) return;
    this.#ended = true;
    this.status.textContent = text;
    this.node.classList.add("ended");
  }

  // Shows the files, once the last has come.
  finish() {
    const [{ event }] = this.files;
    const { prompt } = this.request.fields;
    // So that the code which repeats this run gives these pixels, or fails, once the adapter has been replaced.
    if (event.adapter_version !== undefined) this.request.fields.adapter_version = event.adapter_version;
    const byOutput = [...Map.groupBy(this.files, (file) => file.event.output).values()];
    const edit = takesImages() ? (file) => takesImages() && editFile(file) : null;
    this.outputs.replaceChildren(...byOutput.map((files) => output(files, `seed ${files[0].event.seed}`, prompt, edit)));
    this.title.textContent = title(event.base_model, event.parameters.adapter);
    this.progress.replaceWith(element("ul", { class: "facts" }, ...facts(event, this.capabilities).map((fact) => element("li", {}, fact))));
    const notes = this.node.appendChild(element("div"));
    if (event.revised_prompt) notes.append(element("p", { class: "written" }, "The model wrote: ", element("bdi", {}, event.revised_prompt)));
    notes.append(...event.warnings.map((warning) => element("p", { class: "warning" }, this.#reword(warning))));
    if (event.nodes) notes.append(movesTable(byOutput.map(([file]) => file.event), `${stem(event, prompt)}_seed${event.seed}`));
    const seconds = ((performance.now() - this.#began) / 1000).toFixed(1);
    this.end(`Done in ${seconds} s${this.#restarted ? ", after a restart" : ""}`);
    this.finished = true;
  }

  #reword(warning) {
    const text = inPagesWords(warning);
    return warning.startsWith("image ") ? nameFile(text, this.request.files.image ?? []) : text;
  }

  #advance({ phase, step, total }) {
    if (phase === "restarted") {
      this.#restarted = true;
      this.outputs.replaceChildren();
    }
    this.#atDenoiser ||= phase === "queued" || phase === "denoise";
    this.progress.value = phase === "denoise" ? step / total : 0;
    const texts = {
      restarted: "Starting again…",
      queued: "Queued…",
      prepare: `Preparing, ${step} of at most ${total}`,
      denoise: step < total ? `Step ${step} of ${total}` : "Decoding…",
    };
    this.status.textContent = (this.#restarted ? "Restarted · " : "") + texts[phase];
  }

  #preview(event) {
    while (this.outputs.children.length <= event.index) this.outputs.append(element("figure", {}, frame(event, element("img", { alt: "" }))));
    // The same element shows its old image until the new one is decoded, so nothing flickers.
    const image = this.outputs.children[event.index].querySelector("img");
    image.src = dataUrl(event);
    image.alt = `Preview at step ${event.step}`;
  }

  #keep(event) {
    const bytes = Uint8Array.from(atob(event.b64_json), (character) => character.charCodeAt(0));
    const blob = new Blob([bytes], { type: event.media_type });
    this.files.push({ event, name: fileName(event, this.request.fields.prompt), blob, group: this });
  }
}
