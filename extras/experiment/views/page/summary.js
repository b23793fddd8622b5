// The task at the top of the page, and below the switches the table and the advice.

const METHODS = {
  erm: "plain training",
  div: "with the paper's loss, L_Div, which pushes the heads apart",
  "erm-tuned": "our control: plain training at a tuned rate",
  "erm-warmup": "our control: plain training with a gentler start",
  placebo: "our control: noise as large as L_Div's push",
  "on-data": "our loss, which parts the heads along real changes of an image",
  scores: "our control, which parts the heads' answers",
  place: "our loss, which sends the heads to different places",
  windows: "our control, in which each head sees a fixed part of the image",
};
// Each way to choose heads: its name, here and in the table, and what it means.
const RULES = {
  all: ["All heads"],
  head: ["Sel", "Sel is the paper's rule: keep the head that does best on validation images."],
  subset: ["subset", "“subset” is our rule: keep the set of heads that does best on validation images."],
  factors: [
    "factors",
    "“factors” is our rule: multiply each head by a number fitted to validation images. " +
      "1 leaves a head as it is, 0 switches it off, and a negative number subtracts it. " +
      "Each class's score is also shifted.",
  ],
  chosen: ["chosen", "“chosen” are the heads that were given to --keep."],
  exported: ["exported", "“exported” are the heads that this model's file keeps."],
};

const chosenBy = () => (results.by === "mean" ? "accuracy" : "worst group");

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
  const explained = ({ method, title }) =>
    METHODS[method] ? `“${title}” (${METHODS[method]})` : `“${title}”`;
  const methods = list([...new Set(content.runs.map(explained))]);
  document.title = `DiverseViT: ${images.source}`;
  fill("source", images.source);
  fill(
    "introduction",
    `A model should name each image's class, ${some(images.classes)}`,
    hasShortcut(images)
      ? [", but in training a ", el("b", {}, "shortcut"), `, ${some(images.attributes)}, mostly gave it away. `]
      : ". No shortcut was named, so this page cannot tell which heads read one. ",
    results && !content.scored && `It was trained as ${methods}. `,
    `Its last layer has ${count(H, "part")}, called `,
    el("b", {}, "heads"),
    ", which you can switch off with no new training.",
  );
  drawTask(images);
}

function drawResults() {
  const { best: [, way], rival, usable, doubts, name, seeds } = results;
  fill("results", table(results.lines));
  fill("differences", table(results.differences));
  const caution = (text) => el("p", { class: "caution" }, text);
  fill("cautions", results.cautions.map(caution));
  if (usable) {
    const cell = [...$("results").querySelectorAll("tbody th")].find((x) => x.textContent === name);
    cell.prepend("★ ");
    cell.parentNode.classList.add("recommended");
    fill(
      "recommendation",
      el("h2", {}, `To export: ★ ${name}`),
      el("p", {}, "Of the usable rows, it has the best validation score."),
      doubts.map((text) => el("p", {}, text)),
      el("button", { id: "try", click: showRecommended }, "Show this choice"),
    );
  } else {
    fill("alarms", caution(doubts[0]));
    fill("recommendation", el("h2", {}, "Nothing to export"), el("p", {}, doubts[0]));
  }

  const held = new Set(content.runs.map((run) => run.seed)).size;
  const ours = usable ? [...new Set([way, rival?.[1]])] : [];
  const notes = [
    seeds > 1 && `Each figure is the mean +/- standard deviation of ${seeds} seeds.`,
    `The switches show one seed. ${held < seeds ? `To stay small, the page holds only ${held}.` : ""}`,
    `The validation score is the ${chosenBy()} on validation images, each answered by heads ` +
      "that were chosen without it. So it can lie below the figure beside the switches. " +
      "No test image had a say.",
    results.watched && "This page shows the last epoch. The command printed each row's best.",
    ...ours.filter((x) => x === "subset" || x === "factors").map((x) => RULES[x][1]),
    ...results.legend,
  ];
  fill("notes", notes.filter(Boolean).map((text) => el("li", {}, text)));
}
