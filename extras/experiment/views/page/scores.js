// Each choice's answers, and their scores.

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

// One image's logits, from its heads on. As `finish` in replay.py.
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

// As `Judge` in judge.py.
function judged(images, answers) {
  const right = tally(images, (image, [label]) => answers[image] === label);
  const shares = sharesOf(images, right);
  const weighted = sum(shares.map((share, group) => share * images.weights[group]));
  return { shares, val: weighted / answers.length, worst: least(shares) };
}

const scoresOf = (run, keep) => judged(run.images, answersOf(run, keep));
const hasShortcut = (images) => images.attributes.length > 0;
const groupWord = (images) => (hasShortcut(images) ? "group" : "class");

function groupName(images, group) {
  const [label, attribute] = images.groups[group];
  return [images.classes[label], ...images.attributes.slice(attribute, attribute + 1)].join(", ");
}

// What a head reads when it is alone, as `Scores.heads` in scores.py measures it.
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
  return { real, shortcut, ...verdict };
}

const readings = (run) => (run.readings ??= range(run.H).map((head) => reading(run, head)));
const runsOf = (seed) => content.runs.filter((run) => run.seed === seed);
const without = (run, head) => range(run.H).filter((other) => other !== head);

