// The images that the user gives: one for most tabs, with its mask, and several to rank.

import { $, Problem, button, call, failure, make } from "./common.js";
import { Pad } from "./pad.js";

const MAX_MEGABYTES = 64;
const MAX_CANDIDATES = 64;

export const given = { image: null, candidates: [], margins: [0, 0] };
export const mask = new Pad($("#mask"), "magenta", () => $("#brush").valueAsNumber);
export const sketch = new Pad($("#sketch"), "black", () => 0.01);

/** The server reads it at once, so that a bad file is named before anything is asked of it. */
async function checked(name, url) {
  const file = { name, content: url.includes(",") ? url.slice(url.indexOf(",") + 1) : "" };
  return { file, preview: (await call("preview", file)).url };
}

function read(file) {
  return new Promise((resolve, reject) => {
    if (file.size > MAX_MEGABYTES * 2 ** 20) {
      return reject(new Problem(`${file.name} is over ${MAX_MEGABYTES} MB. Shrink it first.`));
    }
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Problem(`Cannot read ${file.name}.`));
    reader.readAsDataURL(file);
  });
}

export async function setImage(name, url) {
  const upload = await checked(name, url);
  const image = Object.assign($("#upload img"), { src: upload.preview });
  await image.decode();
  const { naturalWidth: width, naturalHeight: height } = image;
  mask.reshape(width, height);
  $("#upload").style.setProperty("--aspect", width / height);
  $("#upload figcaption").textContent = name;
  showImage(upload);
}

/** Dim what any of these models would crop away, where the brush then cannot paint. */
export function showCrop(models) {
  const { naturalWidth: width, naturalHeight: height } = $("#upload img");
  const keptShares = ([w, h]) => [(w * height) / (h * width), (h * width) / (w * height)]
    .map((share) => Math.min(1, share));
  // A model takes the shape that keeps most of the image.
  const crops = models.filter((model) => model.crops && given.image).map(
    (model) => model.sizes.map(keptShares).reduce((a, b) => (b[0] * b[1] > a[0] * a[1] ? b : a)),
  );
  const [x, y] = [0, 1].map((axis) => (1 - Math.min(1, ...crops.map((crop) => crop[axis]))) / 2);
  given.margins = [x, y];
  $("#upload").style.setProperty("--margins", `${100 * y}% ${100 * x}%`);
  $("#cropped").hidden = x + y < 0.005;
}

function showImage(upload) {
  given.image = upload;
  mask.keep(0);
  $("#upload").hidden = !upload;
  $("#file").dispatchEvent(new Event("replaced"));
}

export async function addCandidate(name, url) {
  if (given.candidates.length >= MAX_CANDIDATES) {
    throw new Problem(`${name} is left out: at most ${MAX_CANDIDATES} images are ranked at once.`);
  }
  const upload = await checked(name, url);
  const remove = () => {
    given.candidates = given.candidates.filter((each) => each !== upload);
    item.remove();
  };
  const item = make(
    "li", {}, make("img", { src: upload.preview, alt: "" }), make("span", {}, name),
    button("Remove", remove, { ariaLabel: `Remove ${name}` }),
  );
  given.candidates.push(upload);
  $("#candidates").append(item);
}

function accept(input, take, prepare = () => {}) {
  input.onchange = async () => {
    const files = [...input.files];
    input.value = ""; // So that the same file can be chosen again.
    if (files.length) prepare();
    $("#problems").replaceChildren();
    for (const file of files) {
      try {
        await take(file.name, await read(file));
      } catch (error) {
        $("#problems").append(failure(error));
      }
    }
  };
}

// The image before goes first, so that it is not taken for one that has been refused.
accept($("#file"), setImage, () => showImage(null));
accept($("#files"), addCandidate);
