// The choice of models, the tabs and the form.

import { $, Problem, TABS, button, call, failure, lack, make, notice } from "./common.js";
import * as results from "./results.js";
import { addCandidate, given, mask, setImage, showCrop, sketch } from "./uploads.js";

const BASE = "base"; // In the list of rivals.
const OTHER = "other"; // In the list of sizes.

const form = $("form");
let tab = "draw";
let chosen = []; // The descriptions of one model or two.
let choosing = Promise.resolve();
let numChoices = 0;
let toAskAgain = null; // The result that was in view when other models were chosen.

/** Whether any chosen model has a use for a setting. */
function isUsable(setting) {
  if (setting === "best_of") return chosen.some((model) => model.tasks.includes("image_to_text"));
  if (setting === "width") return chosen.some((m) => m.sizes.length > 1 || m.size_multiple);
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

async function describe(place, uri) {
  place.replaceChildren("Opening…");
  try {
    const model = await call(`model?${new URLSearchParams({ uri })}`);
    place.replaceChildren(...about(model));
    return { ...model, id: uri };
  } catch (error) {
    place.replaceChildren(failure(error));
    return null;
  }
}

async function describeRival(first) {
  const place = $("#about-rival");
  const offersBase = Boolean(first?.base);
  Object.assign($(`#rival [value=${BASE}]`), { hidden: !offersBase, disabled: !offersBase });
  if ($("#rival").value === BASE && !offersBase) $("#rival").value = "";
  const uri = $("#rival").value;
  if (!uri) {
    place.replaceChildren("Choose a second version to see both answer the same prompt and seed.");
    return null;
  }
  if (uri !== BASE) return describe(place, uri);
  const name = `The base of ${first.name}`;
  if (first.base !== first.uri) {
    const base = await describe(place, first.base);
    return base && { ...base, name };
  }
  place.replaceChildren("The same model with its adapter switched off.");
  const unusable_settings = [...first.unusable_settings, "adapter_strength"];
  const forced = { adapter_strength: 0 };
  return { ...first, id: `${BASE} of ${first.id}`, name, forced, unusable_settings, caveats: {} };
}

/** Changes are taken in turn, so a slow model cannot overtake one that was chosen after it. */
function choose() {
  const turn = ++numChoices;
  toAskAgain = results.latest(tab) ?? toAskAgain;
  const [version, rival] = [$("#version").value, $("#rival").value];
  const base = chosen[0]?.uri === version && rival === BASE && chosen[1]?.id;
  results.retireAll([version, rival, base]);
  results.show(tab);
  choosing = choosing.then(async () => {
    if (turn < numChoices) return;
    const first = await describe($("#about-version"), version);
    const second = await describeRival(first);
    if (turn < numChoices) return;
    chosen = [first, second?.id !== first?.id && second].filter(Boolean);
    document.title = `${chosen.map((model) => model.name).join(" and ")} · Tessera playground`;
    if (toAskAgain?.tab === tab && chosen.length) results.askAgain(toAskAgain, chosen);
    toAskAgain = null;
    offerSizes();
    layOut();
  });
}

/** List the sizes that the chosen models can draw, and keep the choice if they can draw it. */
function offerSizes() {
  const kept = `${$("#width").value} by ${$("#height").value}`;
  const sizes = chosen.flatMap((model) => model.sizes).sort(([a], [b]) => a - b);
  const names = [...new Set(sizes.map((sides) => sides.join(" by ")))];
  const step = Math.max(0, ...chosen.map((model) => model.size_multiple ?? 0));
  const isOther = /\d/.test(kept) && !names.includes(kept);
  $("#size").replaceChildren(
    new Option("The model's usual size", ""),
    ...names.map((name) => new Option(`${name} px`, name, false, name === kept)),
    ...(step ? [new Option("Another size…", OTHER, false, isOther)] : []),
  );
  for (const side of [$("#width"), $("#height")]) Object.assign(side, { min: step, step: step || 1 });
  $("#sides small").textContent = `Both are multiples of ${step}.`;
  takeSize();
}

function takeSize() {
  const isOther = $("#size").value === OTHER;
  const listed = $("#size").value.match(/\d+/g) ?? ["", ""];
  ["width", "height"].forEach((name, place) => {
    const field = $(`#${name}`);
    field.value = isOther ? field.value || chosen[0][name] : listed[place];
    field.readOnly = !isOther; // A listed size need not be a multiple, and so is not checked.
  });
  $("#sides").classList.toggle("folded", !isOther);
  const [{ width, height } = {}] = chosen;
  if (width) sketch.reshape(+$("#width").value || width, +$("#height").value || height);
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
  $("label[for=prompt]").textContent = shown.prompt ?? "";
  $("#count").value = $("#n").value;
  const caveat = ({ name, caveats }) => caveats[shown.task] && notice(`${name}: ${caveats[shown.task]}`);
  $("#lacking").replaceChildren(...chosen.map((m) => lack(m, tab) ?? caveat(m)).filter(Boolean));
  const disabled = chosen.every((model) => lack(model, tab));
  Object.assign($(".primary"), { textContent: shown.button, disabled });
  showDefaults();
  showFolded();
  showCrop(chosen.filter((model) => !lack(model, tab)));
  results.show(tab);
}

/** Name the settings that will be sent although they are folded away. */
function showFolded() {
  const set = [...$("#more").querySelectorAll("[name]:enabled")].filter((field) => field.value);
  const words = set.map((field) => `${field.labels[0].textContent.toLowerCase()} ${field.value}`);
  $("#more summary small").textContent = words.join(" · ");
}

function showDefaults() {
  const each = (value) => [...new Set(chosen.map(value))].filter((v) => v != null).join(" and ");
  for (const name of Object.keys(chosen[0]?.sampling ?? {})) {
    const field = $(`#${name}`);
    const own = (model) => (model.unusable_settings.includes(name) ? null : model.sampling[name]);
    if (field) field.placeholder = `${each(own)} (default)`;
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
  for (const field of form.querySelectorAll("[type=number]")) {
    if (field.name in asked) asked[field.name] = field.valueAsNumber; // It may be written as 1e3.
  }
  if (tab === "rank") {
    if (given.candidates.length < 2) throw new Problem("Add at least two images to rank.");
    if (!asked.prompt?.trim()) throw new Problem("Type the text that the images should match.");
    asked.files = given.candidates.map((each) => each.file);
  } else if (asked.source === "sketch") {
    if (!sketch.strokes.length) throw new Problem("Draw something on the sketch pad first.");
    asked.strokes = sketch.strokes;
  } else if (tab !== "draw") {
    if (!given.image) throw new Problem("Add an image first.");
    asked.files = [given.image.file];
  }
  if (tab === "edit") {
    if (!mask.strokes.length && !isUsable("strength")) {
      throw new Problem("Paint over the part to redraw first.");
    }
    asked.strokes = mask.strokes;
    asked.margins = given.margins;
  }
  const link = ({ uri, forced }) =>
    `#${new URLSearchParams({ version: uri, ...Object.fromEntries(fields), ...forced })}`;
  return [structuredClone(asked), link];
}

form.onsubmit = async (event) => {
  event.preventDefault();
  toAskAgain = null;
  await choosing;
  $("#problems").replaceChildren();
  let result;
  try {
    result = results.begin(tab, ...question(), chosen);
  } catch (error) {
    return $("#problems").append(failure(error));
  }
  results.show(tab);
  result.element.scrollIntoView({ block: "nearest" });
  await result.finished;
  result.element.scrollIntoView({ block: "nearest" });
};

/** A link fills in the form. It starts nothing, since any site can send a browser to one. */
function followLink() {
  const values = new URLSearchParams(location.hash.slice(1));
  const version = values.get("version");
  if (version) {
    for (const field of form.querySelectorAll("[name]:not([type=radio], #subject)")) {
      field.value = values.get(field.name) ?? field.defaultValue;
      if (field.value && $("#more").contains(field)) $("#more").open = true;
    }
    results.retire("draw"); // Or its question would be put to the link's model.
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
    .catch((error) => $("#problems").append(failure(error)));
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
  layOut();
});
// A browser cannot point to a wrong value that is folded away.
$("#more").addEventListener("invalid", () => ($("#more").open = true), true);
for (const radio of form.elements.source) radio.onchange = layOut;
$("#size").onchange = $("#sides").onchange = takeSize;
$("#more").oninput = showFolded;
// Small images keep their pixels, and larger ones are shrunk smoothly.
document.addEventListener("load", ({ target }) => {
  target.classList.toggle("smooth", target.naturalWidth > 256);
}, true);
$("#n").oninput = () => ($("#count").value = $("#n").value);
$("#new-seed").onclick = () => ($("#seed").value = 1 + Math.floor(Math.random() * 99999));
$("#close").onclick = () => $("dialog").close();
$("#version").onchange = $("#rival").onchange = choose;
window.onhashchange = followLink;

layOut();
try {
  const { given: [first, second = ""], offered } = await call("models");
  const options = () => Object.entries(offered).map(
    ([value, label]) => make("option", { value, title: value }, label),
  );
  $("#version").append(...options());
  $("#rival").append(new Option("No other", ""), new Option("Its untuned base", BASE), ...options());
  [$("#version").value, $("#rival").value] = [first, second];
  followLink();
} catch (error) {
  $("#about-version").append(failure(error));
}
