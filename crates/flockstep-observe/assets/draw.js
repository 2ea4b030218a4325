// Draws the page, and follows its buttons.

/** The live run, or those of a report. All are in the charts, and the rest is of the chosen one. */
let [runs, chosen] = [[], 0];

function draw() {
  const run = runs[chosen];
  byId("run").hidden = byId("banner").hidden = !run;
  if (!run) return;
  document.title = `${run.name} · ${stateOf(run)} · Flockstep`;
  // A tab in the background needs only its title.
  if (document.hidden && run.live) return;
  const workers = workersOf(run);
  drawRuns();
  drawHealth(run, workers);
  drawFigures(run, workers);
  drawCheckpoints(run);
  drawWorkers(workers);
  drawEvents(run);
  drawSetup(run, workers);
  drawQueues(run);
  drawCurves(runs, run);
}

function drawRuns() {
  byId("runs").hidden = runs.length < 2;
  const row = (run, index) => {
    const button = element("button", "", key(run.name, RUN_TONES[index]));
    Object.assign(button, { value: index, ariaPressed: index === chosen });
    const [evaluation, choice] = [run.evaluations.loss?.latest, choiceOf(run)];
    const figures = [number(lossOf(run)), number(evaluation), rate(perSecond(run, "samples")), choice ? whole(choice.step) : NONE];
    return [index, button, pill(stateOf(run)), whole(stepOf(run)), ...figures, whole(run.fault_count)];
  };
  const figures = ["Step", "Loss", "Evaluation", "Samples a second", "Checkpoint", "Faults"].map(name => [name, "number"]);
  fill(byId("compared"), runs.length > 1 && table([["Run", "words bare"], ["State", "bare"], ...figures], runs.map(row)));
}

function onClick(id, change) {
  byId(id).onclick = ({ target }) => {
    change(target);
    draw();
  };
}

onClick("compared", target => (chosen = +(target.closest("button")?.value ?? chosen)));
onClick("log", target => (wantsLog = target.ariaPressed !== "true"));
onClick("more", () => (showsAllWorkers = !showsAllWorkers));
onClick("theme", () => {
  const { style } = document.documentElement;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
});
addEventListener("resize", draw);
document.addEventListener("visibilitychange", draw);
byId("phases").append(...PHASES.map(([phase, tone]) => key(phase, tone)));
