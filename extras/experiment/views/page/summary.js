// The top of the page: the task, the recommendation and the table.

const METHODS = {
  erm: "ERM is plain training.",
  div: "Div adds a loss, L_Div, that pushes the heads to read different things.",
  "erm-tuned": "“ERM, tuned” is plain training at a learning rate that suits it.",
  "erm-warmup": "“ERM + warm-up” is plain training with a gentler start.",
  placebo: "“placebo” adds noise as large as L_Div's push, which asks for no diversity.",
  "on-data": "“on-data” pushes the heads to respond differently to real changes of an image.",
  scores: "“scores” pushes the heads' answers to be uncorrelated within a class.",
  place: "“place” pushes the heads to read different parts of the image.",
  windows: "“windows” lets each head see only its own fixed part of the image.",
};
const FACTORS =
  "A fitted factor is a number by which a head's output is multiplied: 1 leaves the head as " +
  "it is, and 0 switches it off. A negative factor subtracts what the head says, which can " +
  "cancel a shortcut that other heads read too. Each class's score is also shifted.";
// Each way to choose heads: its button, what it takes, and what that means.
const RULES = {
  all: ["All heads", "all its heads", "Every head is on, as in training."],
  head: [
    "Best single head (Sel)",
    "its best single head",
    "Sel keeps the one head that does best alone on validation images.",
  ],
  subset: [
    "Best set",
    "its best set of heads",
    "“subset” keeps the set of heads that does best on validation images.",
  ],
  factors: ["Fitted factors", "a fitted factor for each head", FACTORS],
  chosen: ["Chosen before", "", "The heads that were given to --keep."],
  exported: ["As exported", "", "The heads that this model's file keeps."],
};
const COLUMNS = { id: "shortcut holds (ID)", ood: "shortcut is no help (OOD)" };

const columnNames = () =>
  Object.entries(content.columns).map(([key, name]) => COLUMNS[key] ?? name);
const rowsOf = (method, way) =>
  content.records.filter((x) => x.method === method).map((x) => x.rows[way]);

function thumbnail(images, shown) {
  const alt = `image ${shown.index}: ${groupName(images, images.group[shown.index])}`;
  return el("img", { src: shown.src, alt, title: alt });
}

const trainedOn = (images, group) =>
  images.trained.find(([y, a]) => `${y},${a}` === `${images.groups[group]}`)?.[2] ?? 0;

// One image of each of the first groups. The thumbnails begin with one of every group.
function drawTask(images) {
  function figure(shown) {
    const group = images.group[shown.index];
    const n = trainedOn(images, group).toLocaleString("en");
    const caption = [el("b", {}, groupName(images, group)), el("br"), `${n} in training`];
    return el("figure", {}, thumbnail(images, shown), el("figcaption", {}, caption));
  }
  fill("task", images.shown.slice(0, Math.min(images.groups.length, 4)).map(figure));
}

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
  );
  fill(
    "heads-are",
    `The model's last layer has ${count(H, "part")}, called `,
    el("b", {}, "heads"),
    ". Each gathers what it finds useful from the image, and the answer is made from their sum. ",
    "You can switch heads off below, with no new training, and see what changes.",
  );
  drawTask(images);
  if (!hasResults) return;
  const first = runsOf(allSeeds[0]);
  fill(
    "what-ran",
    content.scored
      ? "A given model was scored. Nothing was trained."
      : `This run trained ${count(first.length, "method")}, with ` +
          `${count(allSeeds.length, "seed")}. A seed fixes the random draws of training. ` +
          first.map((run) => METHODS[run.method] ?? "").join(" "),
  );
  fill(
    "cautions",
    content.cautions.map((text) => el("p", { class: "caution" }, text)),
  );
}

function drawRecommendation() {
  const { method, way, usable, doubts } = content.advice;
  const [plain] = runsOf(allSeeds[0]);
  const run = recommendedRun();
  const average = (name, rule, key) => percent(mean(rowsOf(name, rule).map((row) => row[key])));
  function sentence(key, where) {
    if (!(key in content.columns)) return "";
    const other = `, against ${average(plain.method, "all", key)} for ${plain.title} with all heads`;
    const figure = el("b", {}, average(method, way, key));
    return el("li", {}, `${where}: `, figure, (run !== plain || way !== "all") && other);
  }
  const seeds = allSeeds.length > 1 ? `, as a mean of ${allSeeds.length} seeds` : "";
  fill(
    "recommendation",
    el("h2", {}, usable ? `Take ${run.title} with ${RULES[way][1]}` : "No model is usable"),
    el(
      "p",
      {},
      `The row “${rowName(run, way)}” had the best `,
      `${content.by === "mean" ? "accuracy" : "worst group"} on validation images${seeds}. `,
      "No test image had a say. On test images it gets:",
    ),
    el(
      "ul",
      {},
      sentence("ood", "where the shortcut is no help"),
      sentence("test", "over all of them"),
      sentence("worst_group", "in its worst group"),
      sentence("id", "where the shortcut holds"),
    ),
    doubts.map((text) => el("p", { class: "caution" }, text)),
    el("button", { id: "try", click: showRecommended }, "Show this choice"),
  );
}

function drawShortTable() {
  const ways = [...new Set(["all", "head", content.advice.way])];
  function line(run, way) {
    const rows = rowsOf(run.method, way);
    const figures = (key) => (rows.every(Boolean) ? spread(rows.map((row) => row[key])) : "");
    return [rowName(run, way), ...Object.keys(content.columns).map(figures)];
  }
  const lines = runsOf(allSeeds[0]).flatMap((run) => ways.map((way) => line(run, way)));
  fill("short-table", table(["accuracy in %", ...columnNames()], lines));
  fill(
    "short-notes",
    allSeeds.length > 1
      ? `Mean ± standard deviation of ${allSeeds.length} seeds. `
      : "This is one seed, and another may differ a lot. ",
    ways.slice(1).map((way) => `${RULES[way][2]} `),
  );
  fill("full-table", content.table);
}
