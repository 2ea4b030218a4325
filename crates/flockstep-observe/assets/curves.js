// The charts of one run, or of several together.

const RUN_TONES = ["blue", "amber", "green", "violet", "teal", "pink", "olive", "grey"];
/** These come first, under these titles. */
const TITLES = new Map([["lr", "Learning rate"], ["grad_norm", "Gradient norm"]]);

/** Until the user chooses, a loss that spans two decades gets a log scale. */
let wantsLog = null;

/** For each chart by name, its series. Several runs each have a colour, and evaluation is dashed. */
function seriesOf(runs) {
  const [named, loss, throughput] = [new Map(), [], []];
  for (const [index, run] of runs.entries()) {
    const add = (list, curve, what, tone) => {
      const isEvaluation = what === "evaluation";
      const look = runs.length === 1
        ? { name: what, tone }
        : { name: isEvaluation ? `${run.name} evaluation` : run.name, tone: RUN_TONES[index], style: isEvaluation ? "dashed" : "" };
      list.push({ ...look, points: curve.points, gaps: curve.gaps, latest: curve.latest });
      const lost = curve.lost.filter(point => point[0] > run.step);
      if (lost.length) list.push({ name: `${look.name}, lost`, tone: look.tone, style: "lost", points: lost });
    };
    const listFor = name => (name === "loss" ? loss : named.get(name) ?? named.set(name, []).get(name));
    add(loss, run.loss, "training", "blue");
    add(throughput, run.throughput, "samples a second", "green");
    for (const [name, curve] of Object.entries(run.metrics)) add(listFor(name), curve, "training", "blue");
    for (const [name, curve] of Object.entries(run.evaluations)) add(listFor(name), curve, "evaluation", "amber");
  }
  const rank = ([name]) => (TITLES.has(name) ? [...TITLES.keys()].indexOf(name) : TITLES.size);
  return { loss, throughput, named: [...named].sort((a, b) => rank(a) - rank(b)) };
}

function marksOf({ faults, patches, checkpoints }) {
  const mark = kind => note => ({ kind, step: note.step, text: gist(note) });
  const saved = checkpoints.filter(exists).map(({ step }) => ({ kind: "checkpoint", step, text: `checkpoint of step ${whole(step)}` }));
  return [...saved, ...patches.map(mark("patch")), ...faults.map(mark("fault"))];
}

function legend(series) {
  return series.map(({ name, tone, style, latest }) => {
    const value = latest != null && element("span", isNotFinite(latest) ? "alarm" : "", ` ${number(latest)}`);
    return element("span", `key ${tone} ${style ?? ""}`, name, value);
  });
}

/** The marks are those of the `chosen` run. */
function drawCurves(runs, chosen) {
  const { loss, throughput, named } = seriesOf(runs);
  const options = { last: Math.max(...runs.map(run => run.reached)), marks: marksOf(chosen) };
  const points = runs.flatMap(run => [...run.loss.points, ...run.loss.lost]);
  const [least, most] = [Math.min(...points.map(point => point[2])), Math.max(...points.map(point => point[4]))];
  const log = (byId("log").ariaPressed = wantsLog ?? (least > 0 && most > 100 * least));
  const kinds = Object.entries(MARKS).filter(([kind]) => options.marks.some(mark => mark.kind === kind));
  fill(byId("loss-legend"), ...legend(loss), ...kinds.map(([kind, [tone]]) => key(kind, `${tone} ${kind}`)));

  const card = ([name, series]) => {
    const title = element("h2", "", TITLES.get(name) ?? name, element("span", "legend", ...legend(series)));
    return keyed(name, element("section", "card", title, element("div", "chart")));
  };
  // All are laid out before any is measured.
  fill(byId("curves"), ...named.map(card));
  chart(byId("loss"), loss, { ...options, log });
  chart(byId("throughput"), throughput, { ...options, rates: true });
  named.forEach(([, series], at) => chart(byId("curves").children[at].lastChild, series, options));
}
