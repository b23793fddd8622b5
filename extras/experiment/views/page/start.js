// Putting it together.

const recommendedRun = () =>
  runsOf(allSeeds[0]).find((run) => run.method === content.advice.method);
const isRecommended = (run, way) =>
  content.advice?.usable && run.method === content.advice.method && way === content.advice.way;

function chooseRecommended() {
  const [run, { way }] = [recommendedRun(), content.advice];
  show(run);
  choose(run.rows[way].keep, way === "factors");
}

function showRecommended() {
  chooseRecommended();
  $("switchboard").scrollIntoView();
  $("method").focus({ preventScroll: true });
}

function show(run) {
  state.run = run;
  drawVerdict(state);
  if (!run.tail && run.sets.filter((key) => key !== "factors").length < 2 ** run.H - 1) {
    const limit =
      " For this model, the page cannot try every set of heads. " +
      "It knows each head alone, all but one, and the ready-made choices.";
    $("verdict").append(el("b", { id: "limit" }, limit));
  }
  drawChoices(state);
  fill(
    "cards",
    range(run.H).map((head) => card(run, head)),
  );
  $("cards").classList.toggle("many", run.H > 6);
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
  chooseRecommended();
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
