// One press of Run: a request, or two that are compared. No failure takes an earlier result off the page.

import * as api from "./api.js";
import * as controls from "./controls.js";
import { byId, element } from "./dom.js";
import { Group } from "./group.js";
import * as results from "./results.js";

// Each costs a pass of the VAE for every output.
const PREVIEWS = 6;
// A run that the server has neither taken nor refused by then is shown as waiting.
const PATIENCE_MS = 500;
// For how long a passing message stays, so that it can be read.
const READING_MS = 3000;
const BROKEN_OFF = "The server cannot be reached, or broke off. Check that it is running, and try again.";

export class Run {
  #stopper = new AbortController();
  #refused = false;
  // When it failed because the stack was asleep or down.
  #outageAt = null;

  constructor(capabilities) {
    this.capabilities = capabilities;
    this.groups = controls.requests().map((request) => new Group(request, capabilities));
    this.node = element("div", { class: "run" }, ...this.groups.map((group) => group.node));
  }

  stop() {
    this.#stopper.abort();
  }

  // Call this while the stack is serving: an error that says otherwise is out of date.
  forgetOutage() {
    if (this.#outageAt === null || performance.now() - this.#outageAt < READING_MS) return;
    this.#outageAt = null;
    byId("request-error").textContent = "";
    if (!this.groups.some((group) => group.finished)) results.dropLive(this);
  }

  // Resolves when every request has ended, however it ended.
  async start() {
    const patience = setTimeout(() => results.showLive(this), PATIENCE_MS);
    // The adapter's request goes first: if it is refused, the base model's is not sent.
    const followed = [];
    for (const group of this.groups.toReversed()) {
      if (this.#refused) break;
      await new Promise((answered) => followed.push(this.#follow(group, answered).finally(answered)));
    }
    await Promise.all(followed);
    clearTimeout(patience);
    if (this.groups.some((group) => group.finished)) results.keep(this);
    else if (this.#refused) results.dropLive(this);
    else if (this.#stopper.signal.aborted) setTimeout(() => results.dropLive(this), READING_MS);
  }

  async #follow(group, answered) {
    const { request } = group;
    try {
      for await (const event of api.stream(request, this.#delivery(request.fields), this.#stopper.signal)) {
        if (!group.accepted) results.showLive(this);
        group.take(event);
        answered();
      }
      if (!group.files.length) throw new Error(BROKEN_OFF);
      group.finish();
    } catch (error) {
      if (this.#stopper.signal.aborted) {
        group.end("Stopped");
        return;
      }
      this.#refused ||= !group.accepted;
      if (!(error instanceof api.Refusal) || error.isOutage) this.#outageAt = performance.now();
      group.end("Failed");
      controls.showError(error instanceof api.Refusal ? error : { message: BROKEN_OFF }, request.files);
    }
  }

  #delivery(fields) {
    const { preview_every, num_inference_steps } = this.capabilities.parameters;
    if (!preview_every) return { progress: true };
    const steps = Number(fields.num_inference_steps?.text) || num_inference_steps?.default || 1;
    return { progress: true, preview_every: Math.min(Math.max(Math.ceil(steps / PREVIEWS), 1), 100) };
  }
}
