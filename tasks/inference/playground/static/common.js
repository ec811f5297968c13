// What the page's modules share: its tabs, making elements, and calling the server.

export const TABS = {
  draw: {
    title: "Draw", button: "Draw images", task: "text_to_image", verb: "draw", prompt: "Prompt",
    purpose: "Describe an image, and the model draws it.",
  },
  edit: {
    title: "Edit", button: "Redraw the image", task: "text_to_image", verb: "draw", prompt: "Prompt",
    purpose: "Paint over a part of an image, and the model redraws that part to fit the prompt.",
  },
  edges: {
    title: "Follow edges", button: "Draw along the edges", task: "edges_to_image",
    verb: "follow edges", prompt: "Prompt",
    purpose: "The model draws the prompt along the edges of an image or of your sketch.",
  },
  upscale: {
    title: "Upscale", button: "Upscale the image", task: "super_resolution", verb: "upscale",
    purpose: "The model draws an image again at twice the size. A larger one is shrunk first.",
  },
  caption: {
    title: "Caption", button: "Write a caption", task: "image_to_text", verb: "write captions",
    purpose: "The model says what an image shows, in the style of its training captions.",
  },
  rank: {
    title: "Rank", button: "Rank images", task: "image_to_text", verb: "rank images",
    prompt: "Text to match",
    purpose: "The model orders images by how well they fit a text. A score is the text's " +
      "log-probability as the image's caption, so nearer to 0 is better.",
  },
};

export const $ = (selector) => document.querySelector(selector);

/** Children that are strings stay text, whatever they hold. Empty ones are left out. */
export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter(Boolean));
  return element;
}

export const button = (text, onclick, properties = {}) =>
  make("button", { type: "button", onclick, ...properties }, text);

export const notice = (...text) => make("p", { className: "notice" }, text);

/** Why a model cannot serve a tab, if it cannot. */
export function lack(model, tab) {
  const { task, verb } = TABS[tab];
  if (model.tasks.includes(task)) return null;
  if (!model.learnable_tasks.includes(task)) {
    return notice(`${model.name} is a ${model.noun}, which cannot learn to ${verb}. A transformer can.`);
  }
  const remedy = make("code", {}, `--set dalle.init=${model.uri} --set dalle.tasks.${task}=1`);
  return notice(`${model.name} was not trained to ${verb}. To teach it, train with `, remedy);
}

/** An error whose message is written for the user. Any other is a fault of the page. */
export class Problem extends Error {}

export function failure(error) {
  const isExpected = error instanceof Problem;
  if (!isExpected) console.error(error);
  const text = isExpected ? error.message : "Something unexpected went wrong. Reload the page.";
  return make("p", { className: "notice failure" }, text);
}

function unreachable() {
  throw new Problem("The playground does not answer. Is its command still running?");
}

async function send(path, body, signal) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, signal };
  const response = await fetch(`api/${path}`, body && { ...post, body: JSON.stringify(body) })
    .catch(unreachable);
  if (response.ok) return response;
  if (response.status === 401) {
    throw new Problem("You are no longer logged in. Follow the link that the playground printed.");
  }
  const { error } = await response.json().catch(() => ({}));
  throw new Problem(error ?? `The server failed (${response.status}). Its terminal says why.`);
}

export const call = async (path, body) => (await send(path, body)).json().catch(unreachable);

/** Call a route that reports its progress in lines of JSON, and return its answer. */
export async function follow(path, body, signal, onProgress) {
  const response = await send(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(unreachable);
    if (done) unreachable();
    const lines = value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const { progress, answer, error } of lines.map((line) => JSON.parse(line))) {
      if (error) throw new Problem(error);
      if (answer) return answer;
      onProgress(progress);
    }
  }
}
