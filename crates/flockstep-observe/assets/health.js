// The top of the page: whether the run is healthy, why not, and its main figures.

/** For so many seconds, a fault that the run has got over is still named at the top. */
const RECENT = 600;

/** `run.isOffline` is the page's own: the dashboard has stopped answering. */
function stateOf({ end, live, isOffline }) {
  const said = end?.how ?? (!live ? "unfinished" : isOffline ? "offline" : live.status?.state ?? "starting");
  return said.startsWith("waiting") ? "waiting" : said;
}

const isRunning = run => run.live && !run.end && !run.isOffline;
/** A run that has failed is shown as far as it came, though it may have started again since. */
const stepOf = run => (run.end?.how === "failed" ? run.reached : run.step);
const lossOf = run => (stepOf(run) > run.step ? run.loss.lost.at(-1)?.[2] : null) ?? run.loss.latest;
const perSecond = (run, what) => (stateOf(run) === "waiting" || stateOf(run) === "offline" ? NaN : run.pace[what] / run.pace.seconds);

/** What is wrong at present, each as a sentence. */
function concernsOf(run, workers) {
  const notFinite = (curves, what) => Object.entries(curves).filter(([, curve]) => isNotFinite(curve.latest))
    .map(([name, { latest, gaps }]) => `The ${what}'s ${name} is ${latest}, since step ${whole(gaps.at(-1).first)}.`);
  const named = (state, words) => {
    const ids = workers.filter(worker => worker.state === state).map(worker => worker.id);
    const list = ids.slice(0, 5).join(", ") + (ids.length > 5 ? ` and ${whole(ids.length - 5)} more` : "");
    return isRunning(run) && ids.length > 0 && (ids.length > 1 ? `Workers ${list} are ${words}.` : `Worker ${list} is ${words}.`);
  };
  const unsaved = run.checkpoints.find(({ state }) => state === "failed" || state === "local");
  return [
    ...[...notFinite(run.evaluations, "evaluation"), ...notFinite(run.metrics, "training")].slice(0, 4),
    named("silent", "silent"),
    named("suspect", "in doubt after a failed audit"),
    named("slow", "slow"),
    unsaved && `The checkpoint of step ${whole(unsaved.step)} ${unsaved.state === "local" ? "is" : "failed:"} ${unsaved.remark}.`,
  ].filter(Boolean);
}

/** The banner's first line, and what follows it. */
function verdictOf(run, isSound) {
  const { end, live } = run;
  const [step, when] = [`step ${whole(stepOf(run))}`, clock(run.time, run)];
  const choice = choiceOf(run);
  const take = choice ? `Take the checkpoint of step ${whole(choice.step)}, ${choice.why}.` : `It has no ${run.checkpoints.some(exists) ? "sound " : ""}checkpoint.`;
  switch (stateOf(run)) {
    case "failed":
      return [end.cause.error ?? end.cause.text, end.cause.error && end.cause.text, `The run failed after ${step} (${when}). ${take}`];
    case "finished":
      return [`The run finished at ${step} (${when}).`, end.summary.stopped_early && `It ended early: ${end.summary.stopped_early}`, take];
    case "stopped":
      return [`The run was stopped at ${step} (${when}).`, `${take} The same command resumes the run.`];
    case "unfinished":
      return [`The run had not ended when this report was made.`, `Its last event was at ${step} (${when}). ${take}`];
    case "offline":
      return [`The run has not answered since ${clock(live.now, run)}.`, "This is the last that it said. It was killed, or cannot be reached, and the page goes on when it is back. `flockstep report` shows what is on its disk."];
    case "waiting":
      return [`The run is ${live.status.state}.`];
    default:
      return [run.committed_at === null ? "The run is starting." : isSound ? "The run is healthy." : "The run needs attention."];
  }
}

function drawHealth(run, workers) {
  const [state, concerns] = [stateOf(run), concernsOf(run, workers)];
  const latest = run.end ? null : run.faults.at(-1);
  const isOver = !latest || latest.time < run.committed_at;
  const fault = latest && (!isOver || run.live?.now - latest.time < RECENT) && latest;
  const isSound = isOver && !concerns.length;
  const [headline, ...lines] = verdictOf(run, isSound);
  const paragraph = words => words && element("p", "", words);
  fill(
    byId("banner"),
    element("b", "", headline),
    ...[...lines, ...concerns].map(paragraph),
    fault && paragraph(`The latest fault${isOver ? ", which it got over," : ""} was at step ${whole(fault.step)}: ${gist(fault)}`),
    run.end?.cause ? keyed("cause", detailOf(run.end.cause, true) ?? dim()) : fault && detailOf(fault),
  );
  byId("banner").className = isSound || state === "failed" ? toneOf(state) : "amber";
  fill(byId("name"), run.name);
  fill(byId("state"), pill(state));
  fill(byId("about"), joined(run.setup.workload !== "default" && run.setup.workload, `epoch ${whole(run.epoch + 1)}`));
}

function drawFigures(run, workers) {
  const { total_steps, pace, live } = run;
  const left = isRunning(run) && (total_steps - run.step) / perSecond(run, "steps");
  const seconds = run.seconds + (isRunning(run) ? Math.max(live.now - (run.time ?? live.now), 0) : 0);
  const coming = workers.filter(({ state }) => state === "joining" || state === "healing").length;
  const choice = choiceOf(run);
  const figure = (name, value, more) => keyed(name, element("div", "", element("div", "dim", name), element("b", "", value), dim(more)));
  fill(
    byId("figures"),
    figure("Step", whole(stepOf(run)), total_steps && `of ${total_steps < 1e5 ? whole(total_steps) : rate(total_steps)}`),
    figure("Loss", number(lossOf(run))),
    figure("Samples a second", rate(perSecond(run, "samples"))),
    pace.count > pace.samples && figure("Tokens a second", rate(perSecond(run, "count"))),
    figure("Checkpoint", choice ? whole(choice.step) : NONE, choice?.best && "best"),
    figure("Workers", whole(workers.filter(worker => worker.isReady).length), coming && `and ${coming} coming`),
    figure("Faults", whole(run.fault_count)),
    figure("Time", duration(seconds), left > 0 && `${duration(left)} left`),
  );
  byId("done").style.width = `${(100 * stepOf(run)) / (total_steps || Infinity)}%`;
}
