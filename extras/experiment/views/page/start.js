// The page that page.py fills in. Names come from users' files, so text is only ever put into
// text nodes and attributes, and never parsed as HTML.

const $ = (id) => document.getElementById(id);
const content = JSON.parse($("content").textContent);
const hasResults = "records" in content; // a model that was handed to `explore` has none
const allSeeds = [...new Set(content.records?.map((record) => record.seed))];

// The present choice: a run, its heads that are on, and whether the fitted factors stand in.
const state = { run: null, keep: [], factors: false, examples: 0 };

const RULES = {
  all: ["All heads", "Every head is on, as in training."],
  head: ["Best single head (Sel)", "The one head that does best alone on validation images."],
  subset: ["Best set", "The best set of heads that a search on validation images found."],
  factors: [
    "Fitted factors",
    "Each head is turned up or down by a factor, shown on its card, and each class's score is " +
      "shifted. These were fitted to the same validation images, so the figures flatter them.",
  ],
  chosen: ["Chosen before", "The heads that were given to --keep."],
  exported: ["As exported", "The heads that this model's file keeps."],
};
const SUFFIXES = { all: "", head: " + Sel" };
const METHODS = {
  erm: "ERM is plain training.",
  div: "Div adds a loss, L_Div, that pushes the heads to read different things.",
  "erm-warmup": "ERM + warm-up is plain training with a gentler start, as a control.",
};
const EXAMPLES = 4; // on a card at one time, or as many as there are groups, up to twice this
const GROUPS = 12; // of more groups than this, the worst are listed and the rest folded away

// 1. Small tools ----------------------------------------------------------------------------------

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

function spread(values) {
  const middle = mean(values);
  if (values.length === 1) return fixed(middle);
  const variance = sum(values.map((x) => (x - middle) ** 2)) / (values.length - 1);
  return `${fixed(middle)} ± ${fixed(Math.sqrt(variance))}`;
}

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

function table(header, rows) {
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

// 2. Answers and scores ---------------------------------------------------------------------------

// erf x = 2/√π exp(-x²) Σ 2ⁿ x²ⁿ⁺¹ / (1·3·…·(2n+1)), whose terms all have one sign.
function erf(x) {
  if (!(Math.abs(x) < 4.5)) return Math.sign(x);
  let total = x;
  for (let n = 1, term = x; Math.abs(term) > 1e-11 * Math.abs(total); n++) {
    term *= (2 * x * x) / (2 * n + 1);
    total += term;
  }
  return (2 / Math.sqrt(Math.PI)) * Math.exp(-x * x) * total;
}

// One image's logits, from its heads on. page.py has checked these steps against the model.
function finish({ tail, H, shape: { eps }, images }, keep, image) {
  function linear(name, x) {
    const weight = tail[`${name}.weight`];
    const y = Float64Array.from(tail[`${name}.bias`]);
    for (let row = 0; row < y.length; row++) {
      let total = 0;
      for (let i = 0, at = row * x.length; i < x.length; i++) total += weight[at + i] * x[i];
      y[row] += total;
    }
    return y;
  }
  function norm(name, x) {
    const [weight, bias, middle] = [tail[`${name}.weight`], tail[`${name}.bias`], mean(x)];
    const deviation = Math.sqrt(mean(x.map((value) => (value - middle) ** 2)) + eps);
    return x.map((value, i) => ((value - middle) / deviation) * weight[i] + bias[i]);
  }
  const gelu = (x) => (x * (1 + erf(x / Math.SQRT2))) / 2;

  const d = tail.heads.length / images.group.length / H;
  const heads = new Float64Array(H * d);
  for (const head of keep) {
    for (let i = head * d; i < (head + 1) * d; i++) {
      heads[i] = (tail.heads[image * H * d + i] * H) / keep.length;
    }
  }
  const y = linear("last.out", heads).map(
    (value, i, all) => value + tail.residual[image * all.length + i],
  );
  const mlp = linear("last.mlp.2", linear("last.mlp.0", norm("last.norm2", y)).map(gelu));
  return linear(
    "classifier",
    norm(
      "norm",
      y.map((value, i) => value + mlp[i]),
    ),
  );
}

// The class that the run gives each validation image, or nothing if the page cannot know.
function answersOf(run, keep) {
  const key = keep.join(",");
  if (!run.known.has(key) && run.tail && keep.length) {
    const answers = new Int32Array(run.images.group.length);
    answers.ties = 0; // PyTorch rounds to 32 bits, and could settle these the other way
    for (let image = 0; image < answers.length; image++) {
      const logits = finish(run, keep, image);
      const top = logits.reduce((a, b) => Math.max(a, b));
      answers[image] = logits.indexOf(top);
      answers.ties += logits.filter((x) => top - x < 2e-6 * (1 + Math.abs(top))).length > 1;
    }
    run.known.set(key, answers);
  }
  return run.known.get(key);
}

// In each group, how many images pass the test.
function tally(images, test) {
  const counts = images.groups.map(() => 0);
  images.group.forEach((group, image) => (counts[group] += test(image, images.groups[group])));
  return counts;
}

const sharesOf = (images, counts) => counts.map((n, group) => (100 * n) / images.sizes[group]);

// As `Judge` in selection.py.
function judged(images, answers) {
  const right = tally(images, (image, [label]) => answers[image] === label);
  const weighted = sum(right.map((n, group) => n * images.weights[group]));
  const shares = sharesOf(images, right);
  return { shares, val: (100 * weighted) / answers.length, worst: least(shares) };
}

const scoresOf = (run, keep) => judged(run.images, answersOf(run, keep));
const hasShortcut = (images) => images.attributes.length > 0;
const groupWord = (images) => (hasShortcut(images) ? "group" : "class");

function groupName(images, group) {
  const [label, attribute] = images.groups[group];
  return [images.classes[label], ...images.attributes.slice(attribute, attribute + 1)].join(", ");
}

// What a head reads when it is alone, as `Scores.heads` in selection.py measures it.
function reading(run, head) {
  const { images } = run;
  const [answers, chance] = [answersOf(run, [head]), 100 / images.classes.length];
  const real = mean(judged(images, answers).shares);
  const little = { kind: "little", words: "Tells little by itself" };
  if (!hasShortcut(images)) {
    return {
      real,
      ...(real < chance + 10 ? little : { kind: "real", words: "Tells classes apart" }),
    };
  }
  const follows = tally(images, (image, [, value]) => answers[image] === images.suggests[value]);
  const shortcut = mean(sharesOf(images, follows));
  // A head that ignores the attribute agrees with it by luck, and always if both name one class.
  const saying = images.classes.map(() => 0);
  images.group.forEach((group, image) => (saying[answers[image]] += 100 / images.sizes[group]));
  const luck =
    mean(images.groups.map(([, a]) => saying[images.suggests[a]])) / images.groups.length;
  // Of two classes, always naming the wrong one takes as much reading as naming the right one.
  const pull = (gain) => (images.classes.length === 2 ? Math.abs(gain) : gain);
  const [onReal, onShortcut] = [pull(real - chance), pull(shortcut - luck)];
  function said(kind, cue, reversed) {
    const mostly = Math.min(onReal, onShortcut) < 10 ? "" : "mostly ";
    return { kind, words: `Reads ${mostly}${cue}${reversed ? ", reversed" : ""}` };
  }
  let verdict = { kind: "both", words: "Reads both cues" };
  if (Math.max(onReal, onShortcut) < 10) verdict = little;
  else if (onShortcut > 1.5 * onReal) verdict = said("shortcut", "the shortcut", shortcut < luck);
  else if (onReal > 1.5 * onShortcut) verdict = said("real", "the real cue", real < chance);
  return { real, shortcut, onShortcut, ...verdict };
}

const readings = (run) => (run.readings ??= range(run.H).map((head) => reading(run, head)));
const runsOf = (seed) => content.runs.filter((run) => run.seed === seed);
const rowName = (run, way) => run.title + (SUFFIXES[way] ?? ` + ${way}`);
const without = (run, head) => range(run.H).filter((other) => other !== head);

// 3. The top of the page --------------------------------------------------------------------------

function drawIntroduction() {
  const [{ H, images }] = content.runs;
  const some = (names) =>
    names.length > 4 ? `one of ${names.length}` : names.map((name) => `“${name}”`).join(" or ");
  document.title = `DiverseViT: ${images.source}`;
  fill("source", images.source);
  fill(
    "introduction",
    `The model should name an image's class: ${some(images.classes)}. `,
    hasShortcut(images)
      ? [
          "What shows the class is the ",
          el("b", {}, "real cue"),
          ". But each image also has an ",
          `attribute, ${some(images.attributes)}. Where that gives the class away in training, `,
          "it is a ",
          el("b", {}, "shortcut"),
          ", and a model that takes it fails on the rare ",
          "pairings. A class with an attribute is a ",
          el("b", {}, "group"),
          ". ",
        ]
      : "No attribute was given, so this page cannot tell which heads read a shortcut. ",
    `The model's last layer has ${count(H, "attention head")}. `,
    "You can switch heads off below, with no new training, and see what changes.",
  );
  if (!hasResults) return;
  const first = runsOf(allSeeds[0]);
  fill(
    "what-ran",
    content.scored
      ? `The model in ${content.scored} was scored. Nothing was trained.`
      : `This run trained ${list(first.map((run) => run.title))}, with ` +
          `${count(allSeeds.length, "seed")}. ` +
          first.map((run) => METHODS[run.method] ?? "").join(" "),
  );
  fill(
    "cautions",
    content.texts.slice(1).map((text) => el("p", { class: "caution" }, text)),
  );
}

function drawRecommendation() {
  const [plain, ...others] = runsOf(allSeeds[0]);
  const run = [plain, ...others].find((each) => each.recommended);
  const [way, before] = [run.recommended, plain.rows.all];
  const row = run.rows[way];
  const heads = { all: "all its heads", factors: "a fitted factor for each head" };
  const against = (key) =>
    row === before ? "" : `, against ${percent(before[key])} for ${plain.title} with all heads`;
  const main = "ood" in content.columns ? "ood" : "test";
  function price(other) {
    const { id } = other.rows.all;
    if (other.rows.all === row) return "";
    const cost = id - row.id < 0.05 ? "no cost" : `a cost of ${fixed(id - row.id)} points`;
    return ` ${other.title} with all heads gets ${percent(id)} there: ${cost}.`;
  }
  function tryIt() {
    show(run);
    choose(row.keep, way === "factors");
    $("switchboard").scrollIntoView();
    $("method").focus({ preventScroll: true });
  }
  fill(
    "recommendation",
    el("h2", {}, `Take ${run.title} with ${heads[way] ?? headList(row.keep)}`),
    el(
      "p",
      {},
      `Of the choices for seed ${run.seed}, it had the best `,
      `${content.by === "mean" ? "accuracy" : "worst group"} on validation images`,
      "held_out" in row ? " that it had not been chosen on. " : ". ",
      "No test image had a say.",
    ),
    el(
      "p",
      {},
      main === "ood" ? "On test images where the shortcut is no help" : "On test images",
      " it gets ",
      el("b", {}, percent(row[main])),
      ` right${against(main)}. `,
      "worst_group" in row && `Its worst group gets ${percent(row.worst_group)}.`,
    ),
    "id" in row &&
      el(
        "p",
        {},
        "Where the shortcut holds, as in training, it gets ",
        el("b", {}, percent(row.id)),
        ".",
        [...new Set([run, plain])].map(price),
      ),
    el("button", { id: "try", click: tryIt }, "Show this choice"),
  );
}

const COLUMNS = { id: "shortcut holds (ID)", ood: "shortcut is no help (OOD)" };
const columnNames = () =>
  Object.entries(content.columns).map(([key, name]) => COLUMNS[key] ?? name);

function drawShortTable() {
  const first = runsOf(allSeeds[0]);
  const lines = ["all", "head"].flatMap((way) => first.map((run) => [run, way]));
  const recommended = first.find((run) => run.recommended);
  if (!(recommended.recommended in SUFFIXES)) lines.push([recommended, recommended.recommended]);
  const rows = lines.flatMap(([run, way]) => {
    const own = content.records.filter((x) => x.method === run.method).map((x) => x.rows[way]);
    const figures = (key) => spread(own.map((row) => row[key]));
    return own.every(Boolean)
      ? [[rowName(run, way), ...Object.keys(content.columns).map(figures)]]
      : [];
  });
  fill("short-table", table(["accuracy in %", ...columnNames()], rows));
  fill(
    "short-notes",
    "Sel keeps the one head that does best on validation images. ",
    allSeeds.length > 1
      ? `Mean ± standard deviation of ${allSeeds.length} seeds.`
      : "This is one seed, and another may differ a lot.",
  );
  fill("full-table", content.texts[0]);
}

// 4. The heads ------------------------------------------------------------------------------------

function drawVerdict({ run }) {
  const heads = readings(run);
  const of = (kind) => range(run.H).filter((head) => heads[head].kind === kind);
  function sentence(found, what) {
    if (found.length === run.H && run.H > 1) return `Every head reads ${what}. `;
    if (!found.length) return "";
    return `${capital(headList(found))} read${found.length > 1 ? "" : "s"} ${what}. `;
  }
  const words = [];
  if (hasShortcut(run.images)) {
    const most = best(range(run.H), (head) => heads[head].onShortcut);
    const leans = heads[most].onShortcut > 2 ? `Head ${most} leans on it most. ` : "";
    const none = `No head reads mostly the shortcut. ${leans}`;
    words.push(el("b", {}, sentence(of("shortcut"), "mostly the shortcut") || none));
    words.push(sentence(of("real"), "mostly the real cue"), sentence(of("both"), "both"));
    if (of("shortcut").length === run.H) words.push("So switching is unlikely to help. ");
  }
  fill(
    "verdict",
    words,
    "Click a card to switch its head. Its bars say how often that head alone names the true class",
    hasShortcut(run.images) ? " (real cue), and the class that the shortcut suggests. " : ". ",
    `Guessing gives ${percent(100 / run.images.classes.length)}.`,
  );
}

function heat(value) {
  const stops = [
    [8, 16, 56],
    [60, 110, 170],
    [255, 235, 70],
  ];
  const [from, to, part] = value < 0.5 ? [0, 1, 2 * value] : [1, 2, 2 * value - 1];
  return `rgb(${stops[from].map((x, i) => x + part * (stops[to][i] - x)).join(" ")})`;
}

// The head's attention on one image, over a faint copy of it that says which patch is which.
function attentionMap(run, example, head) {
  const { picture } = run.images.shown[example];
  const [, H, rows, columns] = run.mapped;
  const zoom = 160 / Math.max(picture.naturalWidth, picture.naturalHeight);
  const width = Math.ceil(zoom * picture.naturalWidth);
  const height = Math.ceil(zoom * picture.naturalHeight);
  const label = `Where head ${head} looks`;
  const canvas = el("canvas", { width, height, role: "img", "aria-label": label });
  const pen = canvas.getContext("2d");
  // The last patches may reach over the image's edge. An edited model may have no grid at all.
  const { patch_size: patch, image_size: size } = run.shape;
  const cell = (n, side) => (n === Math.ceil(side / patch) ? patch / side : 1 / n);
  const [down, across] = [height * cell(rows, size[0]), width * cell(columns, size[1])];
  for (const i of range(rows * columns)) {
    pen.fillStyle = heat(run.maps[(example * H + head) * rows * columns + i] / 99);
    const [x, y] = [(i % columns) * across, Math.floor(i / columns) * down];
    pen.fillRect(Math.round(x), Math.round(y), Math.ceil(across), Math.ceil(down));
  }
  pen.globalAlpha = 0.2;
  pen.drawImage(picture, 0, 0, width, height);
  return canvas;
}

function thumbnail(images, shown) {
  const alt = `${shown.name}: ${groupName(images, images.group[shown.index])}`;
  return el("img", { src: shown.src, alt, title: alt });
}

function drawExamples({ run, examples }) {
  const {
    images,
    mapped: [available],
  } = run;
  const n = Math.min(Math.max(images.groups.length, EXAMPLES), 2 * EXAMPLES, available);
  const [{ picture }] = images.shown;
  document.querySelectorAll(".examples").forEach((place, head) => {
    const figures = range(n).map((i) => {
      const example = (examples * n + i) % available;
      const shown = images.shown[example];
      const pair = el("div", {}, thumbnail(images, shown), attentionMap(run, example, head));
      return el(
        "figure",
        {},
        pair,
        el("figcaption", {}, groupName(images, images.group[shown.index])),
      );
    });
    place.classList.toggle("tall", picture.naturalHeight > 1.5 * picture.naturalWidth);
    place.replaceChildren(...figures);
  });
  $("other-examples").hidden = available <= n;
}

function meters({ real, shortcut }) {
  if (shortcut === undefined) return [meter("accuracy", real)];
  return [meter("real cue", real), meter("shortcut", shortcut, "shortcut")];
}

function card(run, head) {
  const read = readings(run)[head];
  const worst = (keep) => percent(scoresOf(run, keep).worst);
  function toggle() {
    choose(range(run.H).filter((each) => state.keep.includes(each) !== (each === head)));
  }
  function only(event) {
    event.stopPropagation();
    choose([head]);
  }
  return el(
    "article",
    { class: "card", click: toggle },
    el(
      "header",
      {},
      el(
        "button",
        { role: "switch", "aria-label": `Head ${head}` },
        el("b", {}, `Head ${head}`),
        el("span", { class: "setting" }),
      ),
      el("button", { click: only, "aria-label": `Only head ${head}` }, "Only this"),
    ),
    el("p", { class: `reads ${read.kind}` }, read.words),
    meters(read),
    run.H > 1 &&
      el(
        "p",
        { class: "quiet" },
        `Worst ${groupWord(run.images)}: ${worst([head])} alone, ${worst(without(run, head))} without it.`,
      ),
    el("div", { class: "examples" }),
  );
}

function drawChoices({ run }) {
  const rows = { all: { keep: range(run.H) }, ...run.rows };
  const ways = Object.keys(RULES).filter(
    (way) => way in rows && (way !== "factors" || run.known.has("factors")),
  );
  const button = (way) =>
    el(
      "button",
      {
        "data-rule": way,
        "data-keep": way === "factors" ? way : rows[way].keep,
        click: () => choose(rows[way].keep, way === "factors"),
      },
      RULES[way][0],
      way === run.recommended && " ★ recommended",
    );
  fill("choices", ways.map(button));
}

// 5. The present choice ---------------------------------------------------------------------------

function drawSwitches({ run, keep, factors }) {
  document.querySelectorAll(".card").forEach((node, head) => {
    const on = keep.includes(head);
    node.classList.toggle("off", !on);
    node.querySelector("[role=switch]").setAttribute("aria-checked", on);
    const factor = factors && `× ${run.rows.factors.factors[head].toFixed(2)}`;
    node.querySelector(".setting").textContent = factor || (on ? "on" : "off");
  });
  const pressed = [];
  for (const button of $("choices").children) {
    const same = button.dataset.keep === (factors ? "factors" : keep.join(","));
    button.setAttribute("aria-pressed", same);
    if (same) pressed.push(button.dataset.rule);
  }
  fill("choice-note", pressed.length ? RULES[pressed[0]][1] : "Your own choice of heads.");
  let heads = keep.length === run.H ? "all heads" : `${keep.length} of ${run.H} heads`;
  if (keep.length && keep.length < Math.min(run.H, 7)) heads = headList(keep);
  fill("present", `${run.title} with ${factors ? "fitted factors" : heads}`);
}

function drawScores({ run }, answers) {
  const { images } = run;
  const [now, before] = [judged(images, answers), scoresOf(run, range(run.H))];
  const erm = runsOf(run.seed).find((other) => other.method === "erm" && other !== run);
  const beside = erm && scoresOf(erm, range(erm.H));
  const word = groupWord(images);

  function figure(key, name) {
    const moved = change(now[key] - before[key]);
    const note = moved ? `${moved} from ${percent(before[key])}` : "as with all heads";
    const value = el("b", { id: key, "data-value": now[key] }, percent(now[key]));
    return el("div", {}, name, value, el("small", {}, note));
  }
  fill("figures", figure("worst", `Worst ${word}`), figure("val", "Accuracy"));

  const trained = new Map(images.trained.map(([label, value, n]) => [`${label},${value}`, n]));
  function line(group) {
    const seen = (trained.get(`${images.groups[group]}`) ?? 0).toLocaleString("en");
    const sizes = `${count(images.sizes[group], "image")}; ${seen} in training`;
    const share = now.shares[group];
    return [
      [groupName(images, group), bar(share), el("small", {}, sizes)],
      [
        el("span", { class: "now", "data-group": group }, fixed(share)),
        el("small", {}, change(share - before.shares[group]) || "\u00a0"),
      ],
      fixed(before.shares[group]),
      ...(beside ? [fixed(beside.shares[group])] : []),
    ];
  }
  const groups = range(images.groups.length);
  if (groups.length > GROUPS) groups.sort((a, b) => now.shares[a] - now.shares[b]);
  const header = [`${word}, % right`, "now", "all heads", ...(beside ? ["ERM"] : [])];
  const [rest, open] = [groups.slice(GROUPS), $("groups").querySelector("details")?.open];
  fill(
    "groups",
    table(header, groups.slice(0, GROUPS).map(line)),
    rest.length > 0 &&
      el(
        "details",
        open ? { open } : {},
        el("summary", {}, `Those are the worst. Show the other ${rest.length}`),
        table(header, rest.map(line)),
      ),
  );
  fill(
    "score-notes",
    hasShortcut(images) && "In “Accuracy”, the attributes weigh the same within each class. ",
    beside && "ERM has all its heads on. ",
    answers.ties > 0 &&
      `Rounding decides ${count(answers.ties, "image")}, so Python may differ there.`,
  );
  const was = (key) => (change(now[key] - before[key]) ? ` (was ${percent(before[key])})` : "");
  fill(
    "strip",
    `Worst ${word} `,
    el("b", {}, percent(now.worst)),
    `${was("worst")}. `,
    "Accuracy ",
    el("b", {}, percent(now.val)),
    `${was("val")}.`,
  );
}

function drawGalleries({ run }, answers) {
  const { images } = run;
  const before = answersOf(run, range(run.H));
  const kinds = {
    "Now right": [false, true],
    "Now wrong": [true, false],
    "Still wrong": [false, false],
  };
  function figure(shown) {
    const [now, label] = [answers[shown.index], images.labels[shown.index]];
    const said = now === label ? ["said ", before[shown.index]] : ["says ", now];
    const name = groupName(images, images.group[shown.index]);
    const caption = [name, el("br"), el("b", {}, said[0], images.classes[said[1]])];
    return el("figure", {}, thumbnail(images, shown), el("figcaption", {}, caption));
  }
  const galleries = Object.entries(kinds).map(([title, [wasRight, isRight]]) => {
    const belongs = (i) =>
      (before[i] === images.labels[i]) === wasRight &&
      (answers[i] === images.labels[i]) === isRight;
    const total = sum(tally(images, belongs));
    const shown = images.shown.filter(({ index }) => belongs(index));
    return el(
      "section",
      {},
      el(
        "h3",
        {},
        `${title}: ${count(total, "image")} `,
        total > 0 && el("small", {}, `${shown.length} shown`),
      ),
      shown.length > 0 && el("div", { class: "gallery", tabindex: 0 }, shown.map(figure)),
    );
  });
  fill("galleries", galleries);
  fill(
    "gallery-note",
    "Compared with the same model with all heads on. ",
    `Every figure counts all ${count(answers.length, "validation image")}. `,
    images.shown.length < answers.length &&
      `The page holds pictures of only ${images.shown.length}, drawn evenly from each ${groupWord(images)}.`,
  );
}

function commandFor({ run, keep, factors }) {
  const call = `model(images, keep=[${keep.join(", ")}])`;
  if (!hasResults)
    return ["In Python, this gives the scores of each class with these heads.", call];
  if (content.scored) {
    const where = `Run it in the folder that holds ${content.scored}, or put in that file's path.`;
    if (factors)
      return [`This prints the factors' test figures. ${where}`, `${run.command} --rules all`];
    return [`This scores your choice on test images. ${where}`, `${run.command} --keep ${keep}`];
  }
  const writes = "Run this where the training was started. It writes the model to pruned.pt";
  if (factors) return [`${writes}.`, `${run.command} --rule factors --export pruned.pt`];
  if (content.inMemory) {
    const file = `${content.out}/seed${run.seed}-${run.method}.pt`;
    const load = `model = diversevit.load_model(${JSON.stringify(file)})`;
    return ["These images were handed over in Python, so use the model there.", `${load}\n${call}`];
  }
  return [
    `${writes}, and prints its test figures.`,
    `${run.command} --keep ${keep} --export pruned.pt`,
  ];
}

function copyCommand() {
  getSelection().selectAllChildren($("command"));
  // A notebook's frame may not use navigator.clipboard.
  fill("copy", document.execCommand("copy") ? "Copied" : "Selected");
}

function choose(keep, factors = false) {
  Object.assign(state, { keep, factors });
  const answers = factors ? state.run.known.get("factors") : answersOf(state.run, keep);
  drawSwitches(state);
  for (const id of ["figures", "groups", "score-notes", "changes"]) $(id).hidden = !answers;
  $("unknown").hidden = Boolean(answers);
  $("take").hidden = !keep.length;
  if (answers) {
    drawScores(state, answers);
    drawGalleries(state, answers);
  } else {
    const why = keep.length
      ? "The page has no figures for this set of heads. The command below tries it."
      : "Switch at least one head on.";
    fill("unknown", why);
    fill("strip", why);
  }
  const [note, command] = commandFor(state);
  fill("command-note", note);
  fill("command", command);
  fill("copy", "Copy");
}

// 6. The methods side by side ---------------------------------------------------------------------

const COLOURS = ["#566070", "#0b63a8", "#b85400", "#8a3f96", "#1c2430", "#00806b"];
const DASHES = ["6 4", "none", "2 3", "9 3 2 3", "12 4"];
const stroke = (i) => ({
  fill: "none",
  stroke: COLOURS[i % COLOURS.length],
  "stroke-dasharray": DASHES[i % DASHES.length],
  "stroke-width": 2,
});

function curve(runs, key, title, meaning) {
  const values = runs.flatMap((run) => run.history.map((epoch) => epoch[key]));
  const top = key === "val" ? 100 : best(values, (x) => x) || 1;
  const epochs = Math.max(...runs.map((run) => run.history.length));
  const x = (epoch) => 48 + (240 * epoch) / Math.max(epochs - 1, 1);
  const y = (value) => 130 - (120 * value) / top;
  const text = (left, down, anchor, words) =>
    svg("text", { x: left, y: down, "text-anchor": anchor }, `${words}`);
  const levels = [0, top / 2, top].flatMap((level) => [
    svg("line", { x1: 48, x2: 288, y1: y(level), y2: y(level), stroke: "#d5dae1" }),
    text(43, y(level) + 4, "end", Number(level.toPrecision(2))),
  ]);
  const lines = runs.flatMap(({ history }, i) => {
    const points = history.map((epoch, at) => [x(at), y(epoch[key])]);
    const [cx, cy] = points.at(-1);
    return [
      svg("polyline", { points: points.join(" "), ...stroke(i) }),
      svg("circle", { cx, cy, r: 3, fill: stroke(i).stroke }),
    ];
  });
  const ends = runs.map((run) => `${run.title} ends at ${run.history.at(-1)[key].toPrecision(3)}`);
  return el(
    "div",
    {},
    el("h3", {}, title),
    el("small", {}, meaning),
    svg(
      "svg",
      { viewBox: "0 0 300 152", role: "img", "aria-label": `${title}: ${list(ends)}` },
      levels,
      lines,
      text(48, 146, "middle", 1),
      text(168, 146, "middle", "epoch"),
      epochs > 1 && text(288, 146, "middle", epochs),
    ),
  );
}

function drawComparison({ run: { seed, images } }) {
  const runs = runsOf(seed);
  $("comparison").hidden = !runs[0].history;
  if (!runs[0].history) return;
  const column = (run) =>
    el(
      "div",
      {},
      el("h3", {}, run.title),
      readings(run).map((read, head) =>
        el("div", { class: "head" }, `Head ${head}`, el("div", {}, meters(read))),
      ),
    );
  fill(
    "comparison-note",
    `Each head alone, for seed ${seed}. `,
    hasShortcut(images) && "Switching heads off helps when they read different cues.",
  );
  fill("methods", runs.map(column));
  fill(
    "curves",
    curve(runs, "l_erm", "L_ERM", "The loss for wrong answers in training."),
    curve(runs, "l_div", "L_Div", "How much the heads overlap. 0 is not at all."),
    curve(runs, "val", "Accuracy in %", "On validation images, with all heads."),
  );
  const sample = (i) =>
    svg("svg", { viewBox: "0 0 40 8" }, svg("path", { d: "M0 4H40", ...stroke(i) }));
  fill(
    "legend",
    runs.map((run, i) => el("span", {}, sample(i), run.title)),
  );
}

function drawTestRows({ run }) {
  const rows = Object.entries(run.rows).map(([way, row]) => [
    rowName(run, way),
    ...Object.keys(content.columns).map((key) => (key in row ? fixed(row[key]) : "")),
    row.keep.join(","),
  ]);
  fill("test-title", `Each way to choose heads, for ${run.title} with seed ${run.seed}`);
  fill("test-rows", table(["accuracy in %", ...columnNames(), "heads"], rows));
}

// 7. Putting it together --------------------------------------------------------------------------

function show(run) {
  state.run = run;
  drawVerdict(state);
  if (!run.tail && run.sets.filter((key) => key !== "factors").length < 2 ** run.H - 1) {
    const limit =
      " This model is too large, or too changed, for the page to try every set of heads. " +
      "It knows each head alone, all but one, and the choices below.";
    $("verdict").append(el("b", { id: "limit" }, limit));
  }
  drawChoices(state);
  fill(
    "cards",
    range(run.H).map((head) => card(run, head)),
  );
  drawExamples(state);
  choose(range(run.H));
  if (!hasResults) return;
  $("method").value = run.method;
  $("seed").value = run.seed;
  drawComparison(state);
  drawTestRows(state);
}

function drawPickers() {
  const seeds = [...new Set(content.runs.map((run) => run.seed))];
  fill(
    "method",
    runsOf(seeds[0]).map((run) => el("option", { value: run.method }, run.title)),
  );
  fill(
    "seed",
    seeds.map((seed) => el("option", {}, seed)),
  );
  if (seeds.length < allSeeds.length) {
    fill(
      "seed-note",
      `To stay small, the page holds ${seeds.length} of the ${allSeeds.length} seeds.`,
    );
  }
  $("pickers").addEventListener("change", () =>
    show(runsOf(Number($("seed").value)).find((run) => run.method === $("method").value)),
  );
}

await unpack();
drawIntroduction();
if (hasResults) {
  drawRecommendation();
  drawShortTable();
  drawPickers();
  // Start where switching has the most to show, and with plain training only if there is no other.
  const promise = ({ method, rows }) =>
    ["erm", "erm-warmup"].includes(method) ? -1 : (rows.subset ?? rows.head).val;
  show(best(runsOf(allSeeds[0]), promise));
} else {
  for (const node of document.querySelectorAll(".needs-results")) node.hidden = true;
  show(content.runs[0]);
}
$("copy").addEventListener("click", copyCommand);
$("other-examples").addEventListener("click", () => {
  state.examples += 1;
  drawExamples(state);
});
$("loading").remove();
document.querySelector("main").hidden = false;
