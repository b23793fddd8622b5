// Below the switches: where the heads look, and the methods side by side.

const EXAMPLES = 4; // for each head, or as many as there are groups, up to twice this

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

function drawExamples({ run, examples }) {
  const { images } = run;
  const [available] = run.mapped;
  const n = Math.min(Math.max(images.groups.length, EXAMPLES), 2 * EXAMPLES, available);
  function figure(head, i) {
    const example = (examples * n + i) % available;
    const shown = images.shown[example];
    const pair = el("div", {}, thumbnail(images, shown), attentionMap(run, example, head));
    const caption = el("figcaption", {}, groupName(images, images.group[shown.index]));
    return el("figure", {}, pair, caption);
  }
  const [{ picture }] = images.shown;
  const tall = picture.naturalHeight > 1.5 * picture.naturalWidth;
  const part = (head) =>
    el(
      "div",
      {},
      el("h3", {}, `Head ${head} `, el("small", {}, readings(run)[head].words)),
      el(
        "div",
        { class: tall ? "examples tall" : "examples" },
        range(n).map((i) => figure(head, i)),
      ),
    );
  fill("looks", range(run.H).map(part));
  $("other-examples").hidden = available <= n;
}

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
    curve(runs, "val", `${capital(chosenBy())} in %`, "On validation images, with all heads."),
  );
  const sample = (i) =>
    svg("svg", { viewBox: "0 0 40 8" }, svg("path", { d: "M0 4H40", ...stroke(i) }));
  fill(
    "legend",
    runs.map((run, i) => el("span", {}, sample(i), run.title)),
  );
}
