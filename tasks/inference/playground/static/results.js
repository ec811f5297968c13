// Results: each is one question, with a column for each of the models that were chosen.

import { $, TABS, button, failure, follow, lack, make, notice } from "./common.js";

const MAX_KEPT = 50; // For each tab, since the images are held in the page's memory.

/** One model's work on a question. It sends "progress" events, and two results may share it. */
class Job extends EventTarget {
  state = "working"; // Then "done", "failed" or "cancelled".
  #controller = new AbortController();
  #began = null;

  constructor(tab, question, model) {
    super();
    const body = { ...question, ...model.forced, model: model.uri };
    this.answer = follow(`answer/${tab}`, body, this.#controller.signal, (s) => this.#report(s));
    this.answer.then(() => this.#end("done"), () => this.#end("failed"));
  }

  cancel() {
    this.#end("cancelled");
    this.#controller.abort();
  }

  #end(state) {
    if (this.state === "working") this.state = state;
  }

  #report(share) {
    let text = share === null ? "Waiting for its turn…" : "Working…";
    if (share) {
      // The first step also pays for opening the model and reading the prompt, so it is not timed.
      this.#began ??= { share, time: performance.now() };
      const seconds = (performance.now() - this.#began.time) / 1000;
      const left = Math.ceil((seconds * (1 - share)) / (share - this.#began.share));
      text = `${Math.floor(100 * share)}%`;
      if (seconds > 1 && left > 0 && left < Infinity) {
        text += `, about ${left < 90 ? `${left} s` : `${Math.round(left / 60)} min`} left`;
      }
    }
    this.dispatchEvent(new CustomEvent("progress", { detail: { share, text } }));
  }
}

class Result {
  /** By the id of each model. */
  jobs = new Map();

  /** `link` opens the form as it was filled in. The jobs of `earlier` are not done again. */
  constructor(tab, question, link, models, earlier) {
    Object.assign(this, { tab, question, link });
    const names = question.files.map((each) => each.name).join(", ");
    this.title = question.prompt ? `“${question.prompt}”` : names || "No prompt";
    const cancel = button("Cancel", () => this.jobs.forEach((job) => job.cancel()));
    const columns = models.map((model) => make("section", { ariaLabel: model.name }));
    this.element = make(
      "article", {},
      make("div", { className: "row" }, make("h2", {}, this.title), cancel),
      make("div", { className: "columns" }, columns),
    );
    const filled = models.map((model, place) => this.#fill(columns[place], model, earlier));
    this.finished = Promise.all(filled).then(() => cancel.remove());
  }

  async #fill(column, model, earlier) {
    const heading = make("h3", {}, model.name);
    const lacking = lack(model, this.tab);
    if (lacking) return column.append(heading, lacking);
    let job = earlier?.jobs.get(model.id);
    if (!job || job.state === "failed") job = new Job(this.tab, this.question, model);
    this.jobs.set(model.id, job);

    const bar = make("progress", { ariaLabel: `Progress of ${model.name}` });
    const status = make("span", {}, "Working…");
    job.addEventListener("progress", ({ detail: { share, text } }) => {
      if (share) bar.value = share;
      status.textContent = text;
    });
    column.append(heading, make("div", { className: "waiting" }, bar, status));
    column.ariaBusy = true;
    let parts;
    try {
      parts = this.#parts(model, await job.answer);
    } catch (error) {
      parts = [job.state === "cancelled" ? notice("Cancelled.") : failure(error)];
    }
    column.replaceChildren(heading, ...parts.filter(Boolean));
    column.ariaBusy = false;
  }

  #parts(model, answer) {
    const settings = Object.entries(answer.settings)
      .map(([name, value]) => `${name.replace("_", " ")} ${value}`).join(" · ");
    const about = [model.name, this.title, settings].filter(Boolean).join(" · ");
    const link = this.tab === "draw"
      ? make("a", { href: this.link(model) }, "Link to these settings")
      : "A saved image is all that it takes to draw it again.";
    return [
      settings && make("p", { className: "settings" }, settings),
      ...answer.notes.map((note) => notice(note)),
      answer.text && make("p", { className: "answer" }, answer.text),
      make("div", { className: `tiles ${this.tab}` }, answer.tiles.map((t) => tile(t, about))),
      answer.command && make(
        "details", {}, make("summary", {}, "Share or repeat"),
        link, make("code", { className: "command" }, answer.command),
      ),
    ];
  }
}

function tile({ url, label, download }, about) {
  const enlarge = () => {
    Object.assign($("dialog img"), { src: url, alt: label });
    $("dialog").dataset.name = download ?? "input.png";
    $("dialog p").textContent = `${label} · ${about}`;
    $("dialog").showModal();
  };
  const save = download && make("a", { href: url, download, ariaLabel: `Save ${download}` }, "Save");
  return make(
    "figure", {},
    button(make("img", { src: url, alt: label }), enlarge, { ariaLabel: `Enlarge ${label}` }),
    make("figcaption", {}, make("span", {}, label), save),
  );
}

const kept = Object.fromEntries(Object.keys(TABS).map((tab) => [tab, { latest: null, earlier: [] }]));

export const latest = (tab) => kept[tab].latest;

/** The latest result no longer answers what the form holds. */
export function retire(tab) {
  const { latest, earlier } = kept[tab];
  kept[tab] = { latest: null, earlier: [latest, ...earlier].filter(Boolean).slice(0, MAX_KEPT) };
}

export function begin(tab, question, link, models, earlier) {
  retire(tab);
  kept[tab].latest = new Result(tab, question, link, models, earlier);
  return kept[tab].latest;
}

/** Other models are being chosen. Move every result from under their names, and stop the work
    of those that are not among `ids`. */
export function retireAll(ids) {
  for (const tab of Object.keys(kept)) {
    latest(tab)?.jobs.forEach((job, id) => ids.includes(id) || job.cancel());
    retire(tab);
  }
}

/** Put a retired result's question to these models. It is not kept if they all answer again. */
export function askAgain(result, models) {
  const { tab, question, link, jobs } = result;
  const isCovered = [...jobs.keys()].every((id) => models.some((model) => model.id === id));
  if (isCovered) kept[tab].earlier = kept[tab].earlier.filter((each) => each !== result);
  begin(tab, question, link, models, result);
}

export function show(tab) {
  const { latest, earlier } = kept[tab];
  const empty = make("p", { className: "empty" }, `Press “${TABS[tab].button}” to see a result here.`);
  const clear = () => {
    const needed = [...(latest?.jobs.values() ?? [])];
    for (const { jobs } of earlier) jobs.forEach((job) => needed.includes(job) || job.cancel());
    kept[tab].earlier = [];
    show(tab);
  };
  const heading = make(
    "div", { className: "row" }, make("h2", {}, "Earlier results"), button("Clear these", clear),
  );
  $("#latest").replaceChildren(latest?.element ?? empty);
  $("#earlier").replaceChildren(...(earlier.length ? [heading, ...earlier.map((r) => r.element)] : []));
}
