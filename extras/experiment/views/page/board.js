// The switches, and all that follows the present choice of heads.

// A run, its heads that are on, and the rule that chose them, if one did.
const state = { run: null, keep: [], way: "all", examples: 0 };
const GROUPS = 8; // of more groups than this, the rest are folded away
const PICTURES = 3; // and so are those of a gallery beyond these

// The head whose loss does most for the worst group, and then for the accuracy. If one does.
function headToDrop(run) {
  if (run.H === 1) return undefined;
  const merit = ({ worst, val }) => worst + val / 1e4;
  const after = (head) => merit(scoresOf(run, without(run, head)));
  const head = best(range(run.H), after);
  return after(head) > merit(scoresOf(run, range(run.H))) ? head : undefined;
}

function drawLead({ run }, head) {
  const words = [`In ${run.title}, switching off one head gains nothing. `];
  if (head !== undefined) {
    const [before, after] = [range(run.H), without(run, head)].map((x) => scoresOf(run, x));
    const moves = (key) => `from ${percent(before[key])} to ${percent(after[key])}`;
    const why = readings(run)[head].kind === "shortcut" ? ", which reads the shortcut" : "";
    const group = hasShortcut(run.images) ? "group (the hardest pairing of class and shortcut)" : "class";
    words[0] = el("b", {}, `Try it: switch off head ${head}${why}. `);
    words.push(`In ${run.title}, the worst ${group} then goes ${moves("worst")}, `);
    words.push(`and the accuracy ${moves("val")}. `);
  }
  const limited = !run.tail && run.sets.filter((key) => key !== "factors").length < 2 ** run.H - 1;
  const limit =
    "For this model, the page cannot try every set of heads. " +
    "It knows each head alone, all but one, and the ready-made choices.";
  fill("lead", words, limited && el("span", { id: "limit" }, limit));
  fill(
    "bars-note",
    "A head's bars say how often it alone names the true class",
    hasShortcut(run.images) ? " (real cue), and the class that the shortcut suggests. " : ". ",
    `Guessing gives ${percent(100 / run.images.classes.length)}.`,
  );
}

function meters({ real, shortcut }) {
  if (shortcut === undefined) return [meter("accuracy", real)];
  return [meter("real cue", real), meter("shortcut", shortcut, "shortcut")];
}

function card(run, head) {
  const read = readings(run)[head];
  function toggle() {
    choose(range(run.H).filter((each) => state.keep.includes(each) !== (each === head)));
  }
  function only(event) {
    event.stopPropagation();
    choose([head]);
  }
  return el(
    "article",
    { class: "card", title: read.words, click: toggle },
    el(
      "header",
      {},
      el(
        "button",
        { role: "switch", "aria-label": `Head ${head}` },
        el("b", {}, `Head ${head}`),
        el("span", { class: "setting" }),
      ),
      el("span", { class: `reads ${read.kind}` }, read.words),
      el("button", { click: only, "aria-label": `Only head ${head}` }, "Only"),
    ),
    meters(read),
  );
}

function drawChoices({ run }) {
  const ways = Object.keys(RULES).filter((way) => way === "all" || way in run.rows);
  const button = (way) => el("button", { "data-rule": way, click: () => follow(way) }, RULES[way][0]);
  fill("choices", ways.map(button));
}

function drawSwitches({ run, keep, way }) {
  document.querySelectorAll(".card").forEach((node, head) => {
    const on = keep.includes(head);
    node.classList.toggle("off", !on);
    node.querySelector("[role=switch]").setAttribute("aria-checked", on);
    const factor = way === "factors" && `×${run.rows.factors.factors[head].toFixed(2)}`;
    node.querySelector(".setting").textContent = factor || (on ? "on" : "off");
  });
  for (const button of $("choices").children) {
    button.setAttribute("aria-pressed", button.dataset.rule === way);
  }
  const ready = "The buttons give ready-made choices, and each explains itself here.";
  fill("choice-note", way && way !== "all" ? RULES[way][1] : ready);
  let heads = keep.length === run.H ? "all heads" : `${keep.length} of ${run.H} heads`;
  if (keep.length && keep.length < Math.min(run.H, 7)) heads = headList(keep);
  const epoch = results?.watched ? ", last epoch" : "";
  fill("present", `${run.title} with ${way === "factors" ? way : heads}${epoch}`);
}

// Of many groups, the worst may all be at 0. So half of those on show are the most changed.
function inOrder(now, before) {
  const groups = range(now.length);
  if (groups.length <= GROUPS) return groups;
  const moved = (group) => Math.abs(now[group] - before[group]);
  groups.sort((a, b) => now[a] - now[b]);
  const rest = groups.splice(GROUPS / 2);
  return [...groups, ...rest.sort((a, b) => moved(b) - moved(a) || now[b] - now[a])];
}

function drawScores({ run }, answers) {
  const { images } = run;
  const [now, before] = [judged(images, answers), scoresOf(run, range(run.H))];
  const baseline = (other) => other !== run && (other.method === "erm" || other.control);
  const word = groupWord(images);

  function figure(key, name) {
    const moved = change(now[key] - before[key]);
    const note = moved ? `${moved} from ${percent(before[key])}` : "unchanged";
    const value = el("b", { id: key, "data-value": now[key] }, percent(now[key]));
    return el("div", {}, name, value, el("small", {}, note));
  }
  fill("figures", figure("worst", `Worst ${word}`), figure("val", "Accuracy"));

  function line(group) {
    const seen = trainedOn(images, group).toLocaleString("en");
    const sizes = `${count(images.sizes[group], "image")}; ${seen} in training`;
    const share = now.shares[group];
    return [
      [groupName(images, group), bar(share), el("small", {}, sizes)],
      [
        el("span", { class: "now", "data-group": group }, fixed(share)),
        el("small", {}, change(share - before.shares[group]) || "\u00a0"),
      ],
      fixed(before.shares[group]),
    ];
  }
  const groups = inOrder(now.shares, before.shares);
  const header = [`${word}, % right`, "now", "all heads"];
  const [rest, open] = [groups.slice(GROUPS), $("groups").querySelector("details")?.open];
  fill(
    "groups",
    table([header, ...groups.slice(0, GROUPS).map(line)]),
    rest.length > 0 &&
      el(
        "details",
        open ? { open } : {},
        el("summary", {}, `Above: the worst, then the most changed or the best. Show the other ${rest.length}`),
        table([header, ...rest.map(line)]),
      ),
  );
  function beside(other) {
    const { worst, val } = scoresOf(other, range(other.H));
    const name = `“${other.title}”${other.control ? ", the control," : ""}`;
    return `With all heads, ${name} has worst ${word} ${percent(worst)} and accuracy ${percent(val)}. `;
  }
  fill(
    "score-notes",
    runsOf(run.seed).filter(baseline).map(beside),
    hasShortcut(images) && "In the accuracy, a class's groups weigh the same. ",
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
    "Newly right": [false, true],
    "Newly wrong": [true, false],
    "Still wrong": [false, false],
  };
  function figure(shown) {
    const says = el("b", {}, `says ${images.classes[answers[shown.index]]}`);
    const caption = [says, el("br"), groupName(images, images.group[shown.index])];
    return el("figure", {}, thumbnail(images, shown), el("figcaption", {}, caption));
  }
  const galleries = Object.entries(kinds).map(([title, [wasRight, isRight]]) => {
    const belongs = (i) =>
      (before[i] === images.labels[i]) === wasRight &&
      (answers[i] === images.labels[i]) === isRight;
    const total = sum(tally(images, belongs));
    const shown = images.shown.filter(({ index }) => belongs(index));
    const gallery = (some) => some.length > 0 && el("div", { class: "gallery" }, some.map(figure));
    const rest = shown.slice(PICTURES);
    return el(
      "section",
      {},
      el("h3", {}, `${title}: ${count(total, "image")}`),
      gallery(shown.slice(0, PICTURES)),
      rest.length > 0 && el("details", {}, el("summary", {}, count(rest.length, "more picture")), gallery(rest)),
    );
  });
  fill("galleries", galleries);
  fill(
    "gallery-note",
    `Of ${count(answers.length, "image")}, against the same model with all heads on. `,
    images.shown.length < answers.length &&
      `The page holds pictures of only ${images.shown.length}.`,
  );
}

// For the shell of the system that the page lies on.
function quoted(word) {
  if (/^[\w./:=,+-]+$/.test(word)) return word;
  if (!navigator.userAgent.includes("Windows")) return `'${word.replaceAll("'", "'\\''")}'`;
  return /[$`%]/.test(word) ? `'${word.replaceAll("'", "''")}'` : `"${word}"`;
}

// The page holds no path. It knows its run's folder only by lying in it.
function folder() {
  if (location.protocol !== "file:") return null;
  const path = decodeURIComponent(location.pathname).replace(/^\/(?=[A-Za-z]:)/, "");
  return (location.host ? `//${location.host}` : "") + path.replace(/\/[^/]*$/, "");
}

// Another name for each choice, since an export replaces no file.
function fileFor({ run, keep, way }) {
  const mask = keep.reduce((total, head) => total + 2n ** BigInt(head), 0n).toString(16);
  const heads = keep.length <= 6 ? `heads${keep.join("-")}` : `set${mask}`;
  const method = run.method.replace(/[^\w-]/g, "_");
  return `${method}-seed${run.seed}-${way === "factors" ? way : heads}-${run.id}.pt`;
}

function commandFor({ run, keep, way }) {
  const factors = way === "factors";
  if (!results) {
    const call = `model(images, keep=[${keep.join(", ")}])`;
    return ["In Python, this gives the scores of each class with these heads.", call];
  }
  const where = content.program.startsWith("python") ? "in the clone" : "in a terminal";
  const start = `Run this ${where}, with DiverseViT's environment activated.`;
  if (content.scored) {
    const note = "To score this choice on test images, repeat your command with this.";
    return [note, factors ? "--rules all" : `--keep ${keep}`];
  }
  const which = `--seed ${run.seed} --method ${quoted(run.method)}`;
  const choice = `${factors ? "--rule factors" : `--keep ${keep}`} --export ${fileFor(state)}`;
  const place = folder()
    ? "It takes the run from the folder in which this page lies."
    : "Put the run's folder in place of FOLDER.";
  return [
    `${start} ${place} It writes the model to a new file.`,
    `${content.program} --out ${quoted(folder() ?? "FOLDER")} ${which} ${choice}`,
  ];
}

function copyCommand() {
  getSelection().selectAllChildren($("command"));
  // A notebook's frame may not use navigator.clipboard.
  fill("copy", document.execCommand("copy") ? "Copied" : "Selected");
}

// By a rule, if this run has it.
function follow(way) {
  const row = state.run.rows[way];
  choose(row ? row.keep : range(state.run.H), row ? way : "all");
}

function choose(keep, way = keep.length === state.run.H ? "all" : null) {
  Object.assign(state, { keep, way });
  const answers = way === "factors" ? state.run.known.get("factors") : answersOf(state.run, keep);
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

