// page.py joins the scripts of this folder into one. Names come from users' files, so text is
// only ever put into text nodes and attributes, and never parsed as HTML.

const $ = (id) => document.getElementById(id);
const content = JSON.parse($("content").textContent);
const { results } = content; // a model that was handed to `explore` has none

const range = (n) => Array.from({ length: n }, (_, i) => i);
const sum = (values) => values.reduce((total, x) => total + x, 0);
const mean = (values) => sum(values) / values.length;
const least = (values) => values.reduce((a, b) => Math.min(a, b));
const best = (items, score) => items.reduce((a, b) => (score(b) > score(a) ? b : a));
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const list = (items) => new Intl.ListFormat("en-GB").format(items.map(String));
const headList = (heads) => `head${heads.length === 1 ? "" : "s"} ${list(heads)}`;
const capital = (text) => text[0].toUpperCase() + text.slice(1);

// Python prints 50.25 as 50.2, and toFixed as 50.3.
const fixed = (x) => (Math.abs(x % 1) === 0.25 ? x * (1 - 1e-9) : x).toFixed(1);
const percent = (x) => `${fixed(x)}%`;
const change = (x) => (Math.abs(x) < 0.05 ? "" : `${x > 0 ? "▲" : "▼"} ${fixed(Math.abs(x))}`);

function dressed(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

const el = (tag, attributes = {}, ...children) =>
  dressed(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  dressed(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function fill(id, ...children) {
  $(id).replaceChildren();
  dressed($(id), {}, children);
}

function table([header, ...rows]) {
  const line = ([name, ...cells]) =>
    el(
      "tr",
      {},
      el("th", { scope: "row" }, name),
      cells.map((cell) => el("td", {}, cell)),
    );
  const top = el(
    "tr",
    {},
    header.map((name) => el("th", { scope: "col" }, name)),
  );
  return el("table", {}, el("thead", {}, top), el("tbody", {}, rows.map(line)));
}

const bar = (value, kind = "") =>
  el("span", { class: `bar ${kind}` }, el("span", { style: `width: ${value}%` }));
const meter = (name, value, kind) =>
  el("div", { class: "meter" }, name, bar(value, kind), el("span", {}, percent(value)));

async function unpacked(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Float32Array(await new Response(stream).arrayBuffer());
}

// A canvas can draw only a picture that has been loaded.
const loaded = (shown) =>
  shown.picture ?? new Promise((load) => (shown.picture = el("img", { src: shown.src, load })));

async function unpack() {
  for (const images of content.images) {
    images.group = await unpacked(images.group);
    images.labels = images.group.map((group) => images.groups[group][0]);
    images.sizes = tally(images, () => true);
    for (const shown of images.shown) shown.src = `data:image/jpeg;base64,${shown.jpeg}`;
  }
  for (const run of content.runs) {
    run.images = content.images[run.images];
    await Promise.all(run.images.shown.slice(0, run.mapped[0]).map(loaded));
    run.maps = await unpacked(run.maps);
    const [answers, n] = [await unpacked(run.answers), run.images.group.length];
    run.known = new Map(run.sets.map((key, i) => [key, answers.subarray(i * n, (i + 1) * n)]));
    for (const name in run.tail) run.tail[name] = await unpacked(run.tail[name]);
  }
}

