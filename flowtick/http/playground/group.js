// One request's pictures, from empty frames through previews to the results.

import { element } from "./dom.js";

const SMALL_SIDE = 128;

export class Group {
  // `edit` takes a picture's file, if the model can edit one.
  constructor({ title, fields }, edit) {
    this.prompt = fields.prompt ?? "";
    this.edit = edit;
    this.began = performance.now();
    this.finished = false;
    this.status = element("span", { class: "status", role: "status" }, "Sending…");
    this.progress = element("progress", { max: 1, value: 0, "aria-label": "Steps" });
    this.pictures = element("div", { class: "pictures" });
    const bar = element("div", { class: "bar" }, element("h2", {}, element("bdi", {}, title)), this.status);
    this.node = element("div", { class: "group" }, bar, this.progress, this.pictures);
    this.figure(0);
  }

  take(event) {
    const kind = event.type.split(".")[1];
    if (kind === "progress") {
      const counted = `${event.phase === "prepare" ? "Preparing" : "Step"} ${event.step} of ${event.total}`;
      this.status.textContent = event.phase === "queued" ? "Queued…" : counted;
      if (event.phase === "denoise") this.progress.value = event.step / event.total;
    } else if (kind === "partial_image") {
      this.draw(event, `Preview at step ${event.step}`).classList.add("preview");
    } else if (kind === "completed") {
      this.complete(event);
    }
  }

  end(text) {
    this.status.textContent = text;
    this.node.classList.add("ended");
  }

  figure(index) {
    while (this.pictures.children.length <= index) {
      this.pictures.append(element("figure", {}, element("div", { class: "frame" }), element("figcaption")));
    }
    return this.pictures.children[index];
  }

  draw(event, alt) {
    const [width, height] = event.size.split("x").map(Number);
    const frame = this.figure(event.index).firstChild;
    // The same element shows its old picture until the new one is decoded, so nothing flickers.
    const image = frame.firstChild ?? frame.appendChild(element("img"));
    image.src = `data:image/png;base64,${event.b64_json}`;
    image.alt = alt;
    image.className = Math.max(width, height) <= SMALL_SIDE ? "small" : "";
    this.pictures.style.setProperty("--aspect", width / height);
    return image;
  }

  complete(event) {
    const image = this.draw(event, this.prompt);
    const name = `${event.seed}.png`;
    const caption = this.figure(event.index).lastChild;
    caption.append(element("span", { class: "seed" }, `seed ${event.seed}`));
    caption.append(element("a", { href: image.src, download: name }, "Save"));
    if (this.edit) {
      const bytes = () => Uint8Array.from(atob(event.b64_json), (character) => character.charCodeAt(0));
      const button = caption.appendChild(element("button", { type: "button" }, "Edit"));
      button.addEventListener("click", () => this.edit(new File([bytes()], name, { type: "image/png" })));
    }
    if (event.log_probs) {
      const values = event.log_probs.map((value) => value.toFixed(3)).join(", ");
      caption.append(element("span", { class: "log-probs" }, `log-probs ${values}`));
    }
    if (event.revised_prompt) caption.append(element("bdi", { class: "text" }, event.revised_prompt));
    if (this.finished) return;
    this.finished = true;
    this.progress.value = 1;
    const facts = [event.size.replace("x", " × "), `${((performance.now() - this.began) / 1000).toFixed(1)} s`];
    if (event.sde_steps) facts.unshift(`noise at steps ${event.sde_steps.join(", ")}`);
    if (event.adapter_version !== undefined) facts.unshift(`version ${event.adapter_version}`);
    this.end(facts.join(" · "));
    this.node.append(...event.warnings.map((warning) => element("p", { class: "warning" }, warning)));
  }
}
