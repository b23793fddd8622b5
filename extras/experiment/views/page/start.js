// Putting it together.

// That seed's model of that method or, if it has none, another.
function runFor(seed, method) {
  const runs = runsOf(seed);
  return runs.find((run) => run.method === method) ?? runs.at(-1);
}

function showRecommended() {
  const [method, way] = results.best;
  state.way = way;
  show(runFor(content.runs[0].seed, method));
  $("switchboard").scrollIntoView();
  $("method").focus({ preventScroll: true });
}

// It keeps the rule. Heads that were chosen by hand mean nothing in another model.
function show(run) {
  state.run = run;
  const suggested = headToDrop(run);
  drawLead(state, suggested);
  drawChoices(state);
  fill(
    "cards",
    range(run.H).map((head) => card(run, head)),
  );
  $("cards").children[suggested]?.classList.add("suggested");
  $("cards").classList.toggle("many", run.H > 6);
  drawExamples(state);
  follow(state.way);
  if (!results) return;
  fill(
    "method",
    runsOf(run.seed).map((other) => el("option", { value: other.method }, other.title)),
  );
  $("method").value = run.method;
  $("seed").value = run.seed;
  drawComparison(state);
}

await unpack();
drawIntroduction();
if (results) {
  drawResults();
  const seeds = [...new Set(content.runs.map((run) => run.seed))];
  fill(
    "seed",
    seeds.map((seed) => el("option", {}, seed)),
  );
  $("pickers").addEventListener("change", () =>
    show(runFor(Number($("seed").value), $("method").value)),
  );
} else {
  for (const node of document.querySelectorAll(".needs-results")) node.hidden = true;
}
show(runFor(content.runs[0].seed, "div"));
$("copy").addEventListener("click", copyCommand);
$("other-examples").addEventListener("click", () => {
  state.examples += 1;
  drawExamples(state);
});
$("loading").remove();
document.querySelector("main").hidden = false;
