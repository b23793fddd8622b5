// The switches, and all that follows the present choice of heads.

// A run, its heads that are on, and whether the fitted factors stand in.
const state = { run: null, keep: [], factors: false, examples: 0 };
const GROUPS = 8; // of more groups than this, the rest are folded away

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
  );
  fill(
    "bars-note",
    "Click a head to switch it. Its bars say how often it alone names the true class",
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
      isRecommended(run, way) && " ★ recommended",
    );
  fill("choices", ways.map(button));
}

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
  fill("choice-note", pressed.length ? RULES[pressed[0]][2] : "Your own choice of heads.");
  if (factors) $("choice-note").append(" All were fitted to these images, which flatters them.");
  let heads = keep.length === run.H ? "all heads" : `${keep.length} of ${run.H} heads`;
  if (keep.length && keep.length < Math.min(run.H, 7)) heads = headList(keep);
  fill("present", `${run.title} with ${factors ? "fitted factors" : heads}`);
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
      ...(beside ? [fixed(beside.shares[group])] : []),
    ];
  }
  const groups = inOrder(now.shares, before.shares);
  const header = [`${word}, % right`, "now", "all heads", ...(beside ? ["ERM"] : [])];
  const [rest, open] = [groups.slice(GROUPS), $("groups").querySelector("details")?.open];
  fill(
    "groups",
    table(header, groups.slice(0, GROUPS).map(line)),
    rest.length > 0 &&
      el(
        "details",
        open ? { open } : {},
        el("summary", {}, `Above: the worst, then the most changed or the best. Show the other ${rest.length}`),
        table(header, rest.map(line)),
      ),
  );
  fill(
    "score-notes",
    hasShortcut(images) && "In “Accuracy”, the groups of a class weigh the same. ",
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
function fileFor({ run, keep, factors }) {
  const mask = keep.reduce((total, head) => total + 2n ** BigInt(head), 0n).toString(16);
  const heads = keep.length <= 6 ? `heads${keep.join("-")}` : `set${mask}`;
  const method = run.method.replace(/[^\w-]/g, "_");
  return `${method}-seed${run.seed}-${factors ? "factors" : heads}-${run.id}.pt`;
}

function commandFor({ run, keep, factors }) {
  if (!hasResults) {
    const call = `model(images, keep=[${keep.join(", ")}])`;
    return ["In Python, this gives the scores of each class with these heads.", call];
  }
  const where = content.program.startsWith("python") ? "in the clone" : "in a terminal";
  const start = `Run this ${where}, with DiverseViT's environment activated.`;
  if (content.scored) {
    const flags = factors ? "--rules all" : `--keep ${keep}`;
    const note = `${start} Fill in the capitals. It scores this choice on test images.`;
    return [note, `${content.program} ${content.scored} ${flags}`];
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

