// The top of the page: whether the run is healthy, why not, and its main figures.

/** For so many seconds, a fault that the run has got over is still named at the top. */
const RECENT = 600;

/** `run.isOffline` is the page's own: the dashboard has stopped answering. */
function stateOf({ end, live, isOffline }) {
  if (end) return end.how;
  if (!live) return "unfinished";
  if (isOffline) return "offline";
  const said = live.status?.state ?? "stalled";
  return said.startsWith("waiting") ? "waiting" : said;
}

const isRunning = run => run.live && !run.end && !run.isOffline;
/** A run that has failed is shown as far as it came, though it may have started again since. */
const stepOf = run => (run.end?.how === "failed" ? run.reached : run.step);
const lossOf = run => (stepOf(run) > run.step ? run.loss.lost.at(-1)?.[2] : null) ?? run.loss.latest;
const perSecond = (run, what) => (["waiting", "stalled", "offline"].includes(stateOf(run)) ? NaN : run.pace[what] / run.pace.seconds);

/** The steps still to train. Those that rewinds leave out, which may overlap, are not among them. */
function stepsLeft({ step, total_steps, left_out }) {
  let [left, from] = [total_steps - step, step];
  for (const [first, last] of [...left_out].sort((a, b) => a[0] - b[0])) {
    left -= Math.max(Math.min(last, total_steps) - Math.max(first - 1, from), 0);
    from = Math.max(from, last);
  }
  return left;
}

/** What the next launch of a stopped run does. */
function resumeOf({ step, end: { checkpoint } }) {
  if (!checkpoint) return "The same command starts the run again from step 0.";
  return `The same command resumes the run${checkpoint < step ? `, from step ${whole(checkpoint)}` : ""}.`;
}

/** A sentence on the workers of a live run that are in `state`, if any are. */
function sentenceOn(run, workers, state, words) {
  const ids = workers.filter(worker => worker.state === state).map(worker => worker.id);
  const list = ids.slice(0, 5).join(", ") + (ids.length > 5 ? ` and ${whole(ids.length - 5)} more` : "");
  return isRunning(run) && ids.length > 0 && (ids.length > 1 ? `Workers ${list} are ${words}.` : `Worker ${list} is ${words}.`);
}

/** What is wrong at present, each as a sentence. */
function concernsOf(run, workers) {
  const notFinite = (curves, what) => Object.entries(curves).filter(([, curve]) => isNotFinite(curve.latest))
    .map(([name, { latest, gaps }]) => `The ${what}'s ${name} is ${latest}, since step ${whole(gaps.at(-1).first)}.`);
  const unsaved = run.checkpoints.find(({ state }) => state === "failed" || state === "local");
  return [
    isNotFinite(run.loss.latest) && `No step since step ${whole(run.loss.gaps.at(-1).first - 1)} has been finite, so the model has not changed.`,
    ...[...notFinite(run.evaluations, "evaluation"), ...notFinite(run.metrics, "training")].slice(0, 4),
    sentenceOn(run, workers, "silent", "silent"),
    sentenceOn(run, workers, "suspect", "in doubt after a failed audit"),
    !run.end && run.setup.shared?.lost > 0 && "A holder of the optimizer has left, and its copies have yet to be made again.",
    unsaved && `The checkpoint of step ${whole(unsaved.step)} ${unsaved.state === "local" ? "is" : "failed:"} ${unsaved.remark}.`,
  ].filter(Boolean);
}

/** The banner's first line, and what follows it. */
function verdictOf(run, isSound) {
  const { end, live } = run;
  const [step, when] = [`step ${whole(stepOf(run))}`, clock(run.time, run)];
  const take = adviceOn(run);
  switch (stateOf(run)) {
    case "failed": {
      const lines = [...(end.cause.error?.split("\n") ?? []), end.cause.text];
      return [...lines, `The run failed after ${step} (${when}). ${take}`];
    }
    case "finished":
      return [`The run finished at ${step} (${when}).`, end.summary.stopped_early && `It ended early: ${end.summary.stopped_early}`, take];
    case "stopped":
      return [`The run was stopped at ${step} (${when}).`, `${take} ${resumeOf(run)}`];
    case "unfinished":
      return ["The run had not ended when this report was made.", `Its last event was at ${step} (${when}). ${take}`];
    case "offline":
      return [`The run has not answered since ${clock(live.now, run)}.`, "This is the last that it said. It was killed, or cannot be reached, and the page goes on when it is back. `flockstep report` shows what is on its disk."];
    case "waiting":
      return [`The run is ${live.status.state}.`];
    case "stalled":
      return ["The scheduler does not say what it is doing.", `Its last event was at ${step} (${when}).`];
    default:
      if (!isSound) return ["The run needs attention."];
      return [["starting", "restoring"].includes(stateOf(run)) ? `The run is ${stateOf(run)}.` : "The run is healthy."];
  }
}

function drawHealth(run, workers) {
  const [state, concerns] = [stateOf(run), concernsOf(run, workers)];
  const latest = run.end ? null : run.faults.at(-1);
  const isOver = !latest || latest.time < run.trained_at;
  const fault = latest && (!isOver || run.live?.now - latest.time < RECENT) && latest;
  const isSound = isOver && !concerns.length;
  const [headline, ...lines] = verdictOf(run, isSound);
  const paragraph = words => words && element("p", "", words);
  fill(
    byId("banner"),
    element("b", "", headline),
    // A slow worker gets less work, so it is no ill health.
    ...[...lines, ...concerns, sentenceOn(run, workers, "slow", "slow")].map(paragraph),
    fault && paragraph(`${isOver ? "It has trained on since its latest fault," : "The latest fault was"} at step ${whole(fault.step)}: ${gist(fault)}`),
    run.end?.cause ? keyed("cause", detailOf(run.end.cause, true) ?? dim()) : fault && detailOf(fault),
  );
  byId("banner").className = isSound || state === "failed" ? toneOf(state) : "amber";
  fill(byId("name"), run.name);
  fill(byId("state"), pill(state));
  fill(byId("about"), joined(run.setup.workload !== "default" && run.setup.workload, run.epoch != null && `epoch ${whole(run.epoch + 1)}`));
}

function drawFigures(run, workers) {
  const { total_steps, pace, live } = run;
  const left = isRunning(run) && stepsLeft(run) / perSecond(run, "steps");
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
