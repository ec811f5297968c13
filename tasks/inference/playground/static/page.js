// The choice of models, the tabs and the form.

import { $, TABS, button, call, failure, lack, make, notice } from "./common.js";
import * as results from "./results.js";
import { addCandidate, given, mask, setImage, sketch } from "./uploads.js";

const form = $("form");
let tab = "draw";
let chosen = []; // The descriptions of one model or two.
let choosing = Promise.resolve();

/** Whether any chosen model has a use for a setting. */
function isUsable(setting) {
  if (setting === "best_of") return chosen.some((model) => model.tasks.includes("image_to_text"));
  if (setting === "width") return chosen.some((model) => model.sizes.length > 1);
  return chosen.some((model) => !model.unusable_settings.includes(setting));
}

/** A model's size, or a multiple of it, as in "64" or "96 by 64". */
function size({ width, height }, scale = 1) {
  return width === height ? `${scale * width}` : `${scale * width} by ${scale * height}`;
}

function about(model) {
  const day = model.created && new Date(model.created).toLocaleDateString([], { dateStyle: "medium" });
  const tasks = Object.values(TABS).filter((each) => model.tasks.includes(each.task));
  const verbs = new Intl.ListFormat("en-GB").format(new Set(tasks.map((each) => each.verb)));
  const shapes = model.sizes.length > 1 ? " and in other shapes" : "";
  const data = model.num_images ? `, from ${model.num_images.toLocaleString("en")} images` : "";
  return [
    make("p", {}, `Trained to ${verbs} at ${size(model)} px${shapes}${data}.`),
    model.decision && make(
      "details", {}, make("summary", {}, `Registered ${day}, ${model.decision}`), model.reason,
    ),
    model.warning && make(
      "details", { className: "notice" },
      make("summary", {}, model.warning.split(". ")[0]), model.warning.replace(/^.*?\. /, ""),
    ),
  ].filter(Boolean);
}

async function describe(select) {
  const place = $(`#about-${select.id}`);
  if (!select.value) {
    place.replaceChildren("Choose a second version to see both answer the same prompt and seed.");
    return null;
  }
  place.replaceChildren("Opening…");
  try {
    const model = await call(`model?${new URLSearchParams({ uri: select.value })}`);
    place.replaceChildren(...about(model));
    return model;
  } catch (error) {
    place.replaceChildren(failure(error.message));
    return null;
  }
}

/** Changes are taken in turn, so a slow model cannot overtake one that was chosen after it. */
function choose() {
  choosing = choosing.then(async () => {
    const [first, second] = [await describe($("#version")), await describe($("#rival"))];
    chosen = [first, second?.uri !== first?.uri && second].filter(Boolean);
    document.title = `${chosen.map((model) => model.name).join(" and ")} · Tessera playground`;
    offerSizes();
    layOut();
    for (const model of chosen) results.latest(tab)?.ask(model);
  });
}

/** List the sizes that the chosen models can draw, and keep the choice if it is among them. */
function offerSizes() {
  const kept = `${$("#width").value} by ${$("#height").value}`;
  const sizes = chosen.flatMap((model) => model.sizes).sort(([a], [b]) => a - b);
  const names = [...new Set(sizes.map((sides) => sides.join(" by ")))];
  $("#size").replaceChildren(
    new Option("The commonest in training", ""),
    ...names.map((name) => new Option(`${name} px`, name, false, name === kept)),
  );
  takeSize();
}

function takeSize() {
  const [width = "", height = ""] = $("#size").value.match(/\d+/g) ?? [];
  $("#width").value = width;
  $("#height").value = height;
  if (chosen.length) sketch.reshape(+width || chosen[0].width, +height || chosen[0].height);
}

function layOut() {
  const shown = TABS[tab];
  for (const each of $("nav").children) {
    const name = each.dataset.tab;
    Object.assign(each, { ariaSelected: name === tab, tabIndex: name === tab ? 0 : -1 });
    each.classList.toggle("lacking", chosen.every((model) => lack(model, name)));
  }
  // Drawing from a prompt starts from no image, as a sketch does.
  const source = { edges: form.elements.source.value, draw: "sketch" }[tab] ?? "image";
  for (const part of form.querySelectorAll("[data-tabs], [data-needs]")) {
    const { tabs = tab, needs, source: own = source } = part.dataset;
    const isOffered = !needs || isUsable(needs);
    part.hidden = !(tabs.split(" ").includes(tab) && isOffered && own === source);
  }
  // What is not shown is neither checked nor sent.
  for (const field of form.querySelectorAll("[name]")) field.disabled = !!field.closest("[hidden]");
  const whole = tab === "edit" && isUsable("strength");
  $("#purpose").textContent = shown.purpose + (whole ? " With nothing painted, it redraws all." : "");
  $("label[for=prompt]").textContent = shown.prompt;
  $("#count").value = $("#n").value;
  const caveat = ({ name, caveats }) => caveats[shown.task] && notice(`${name}: ${caveats[shown.task]}`);
  $("#lacking").replaceChildren(...chosen.map((m) => lack(m, tab) ?? caveat(m)).filter(Boolean));
  const disabled = chosen.every((model) => lack(model, tab));
  Object.assign($(".primary"), { textContent: shown.button, disabled });
  showDefaults();
  results.show(tab);
}

function showDefaults() {
  const each = (value) => [...new Set(chosen.map(value))].filter((v) => v != null).join(" and ");
  for (const name of Object.keys(chosen[0]?.sampling ?? {})) {
    const field = $(`#${name}`);
    if (field) field.placeholder = `${each((model) => model.sampling[name])} (default)`;
  }
  $("#double").textContent = each((model) => `${size(model)} to ${size(model, 2)} px`);
  $("#low-level").textContent = each((model) => `${size(model, 0.5)} to ${size(model)} px`);
  const examples = chosen.find((model) => model.examples.length)?.examples ?? [];
  $("#prompt").placeholder = examples.length ? "Type, or pick a training caption" : "";
  $("#examples").replaceChildren(
    ...examples.map((text) => button(text, () => ($("#prompt").value = text), { title: text })),
  );
}

function open(name) {
  tab = name;
  $("#problems").replaceChildren();
  layOut();
}

/** What the form asks, or an error that says what it lacks. */
function question() {
  const fields = [...new FormData(form)].filter(([, value]) => value !== "");
  const asked = { ...Object.fromEntries(fields), files: [], strokes: [] };
  if (tab === "rank") {
    if (given.candidates.length < 2) throw new Error("Add at least two images to rank.");
    if (!asked.prompt?.trim()) throw new Error("Type the text that the images should match.");
    asked.files = given.candidates.map((each) => each.file);
  } else if (asked.source === "sketch") {
    if (!sketch.strokes.length) throw new Error("Draw something on the sketch pad first.");
    asked.strokes = sketch.strokes;
  } else if (tab !== "draw") {
    if (!given.image) throw new Error("Add an image first.");
    asked.files = [given.image.file];
  }
  if (tab === "edit") {
    if (!mask.strokes.length && !isUsable("strength")) {
      throw new Error("Paint over the part to redraw first.");
    }
    asked.strokes = mask.strokes;
  }
  const link = (model) => `#${new URLSearchParams([["version", model.uri], ...fields])}`;
  return [structuredClone(asked), link];
}

form.onsubmit = async (event) => {
  event.preventDefault();
  await choosing;
  $("#problems").replaceChildren();
  try {
    results.begin(tab, ...question());
  } catch (error) {
    return $("#problems").append(failure(error.message));
  }
  const result = results.latest(tab);
  results.show(tab);
  const answers = chosen.map((model) => result.ask(model));
  result.element.scrollIntoView({ block: "nearest" });
  await Promise.all(answers);
  result.element.scrollIntoView({ block: "nearest" });
};

/** A link fills in the form. It starts nothing, since any site can send a browser to one. */
function followLink() {
  const values = new URLSearchParams(location.hash.slice(1));
  const version = values.get("version");
  if (version) {
    for (const field of form.querySelectorAll("[name]:not([type=radio])")) {
      field.value = values.get(field.name) ?? field.defaultValue;
      if (field.value && $("#more").contains(field)) $("#more").open = true;
    }
    open("draw");
    if ([...$("#version").options].some((option) => option.value === version)) {
      $("#version").value = version;
    } else {
      $("#problems").append(notice(`The link is for ${version}, which is not offered here.`));
    }
  }
  choose();
}

async function reuse(name) {
  $("dialog").close();
  form.elements.source.value = "image";
  open(name);
  await (name === "rank" ? addCandidate : setImage)($("dialog").dataset.name, $("dialog img").src)
    .catch((error) => $("#problems").append(failure(error.message)));
  form.scrollIntoView({ block: "nearest" });
}

for (const [name, { title }] of Object.entries(TABS)) {
  const each = button(title, () => open(name), { role: "tab" });
  each.dataset.tab = name;
  $("nav").append(each);
  if (name !== "draw") $("#uses").append(button(title, () => reuse(name)));
}
$("nav").onkeydown = ({ key, target }) => {
  const next = { ArrowLeft: target.previousSibling, ArrowRight: target.nextSibling }[key];
  next?.focus();
  next?.click();
};
$("#prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.isComposing) return;
  event.preventDefault();
  $(".primary").click();
};
$("#file").addEventListener("replaced", () => {
  ["edit", "edges", "upscale", "caption"].forEach(results.retire);
  results.show(tab);
});
// A browser cannot point to a wrong value that is folded away.
$("#more").addEventListener("invalid", () => ($("#more").open = true), true);
for (const radio of form.elements.source) radio.onchange = layOut;
$("#size").onchange = takeSize;
$("#n").oninput = () => ($("#count").value = $("#n").value);
$("#new-seed").onclick = () => ($("#seed").value = 1 + Math.floor(Math.random() * 99999));
$("#close").onclick = () => $("dialog").close();
$("#version").onchange = $("#rival").onchange = choose;
window.onhashchange = followLink;

layOut();
try {
  const { given: [first, second = ""], offered } = await call("models");
  const options = () => Object.entries(offered).map(
    ([uri, aliases]) => new Option([uri.replace(/^models:\/(.*)\//, "$1 v"), ...aliases].join(" · "), uri),
  );
  $("#version").append(...options());
  $("#rival").append(new Option("No other", ""), ...options());
  [$("#version").value, $("#rival").value] = [first, second];
  followLink();
} catch (error) {
  $("#about-version").append(failure(error.message));
}
