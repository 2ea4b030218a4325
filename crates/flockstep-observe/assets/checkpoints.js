// The checkpoints, and which of them to take.

const exists = ({ state }) => state === "saved" || state === "doubted";

/** The best checkpoint, or else the newest against which nothing speaks, and why it is that one. */
function choiceOf({ checkpoints }) {
  const sound = checkpoints.filter(({ state }) => state === "saved" || state === "local");
  const chosen = sound.find(({ best }) => best) ?? sound[0];
  if (!chosen) return null;
  const isNewest = !checkpoints.some(it => it.step > chosen.step && ["doubted", "damaged"].includes(it.state));
  const why = chosen.best ? "the best" : isNewest ? "the newest" : "the newest sound one";
  return { ...chosen, why };
}

/** That choice in a sentence, with the last checkpoint if it is another. */
function adviceOn(run) {
  const [choice, last] = [choiceOf(run), run.checkpoints.find(exists)];
  const take = choice ? `Take the checkpoint of step ${whole(choice.step)}, ${choice.why}.` : `It has no ${last ? "sound " : ""}checkpoint.`;
  return last && last.step > (choice?.step ?? -1) ? `${take} The last is of step ${whole(last.step)}${last.remark ? `: ${last.remark}` : ""}.` : take;
}

function drawCheckpoints(run) {
  const row = it => {
    const states = [it.state, it.best && "best", it.pinned && "pinned"].filter(Boolean);
    const about = joined(it.id, it.score && `${it.score[0]} ${number(it.score[1])}`, it.bytes != null && bytes(it.bytes), it.seconds != null && `took ${duration(it.seconds)}`);
    const cell = element("div", "", element("span", "pills", ...states.map(pill), dim(about)), it.remark && element("div", "dim", it.remark));
    return [it.id ?? it.step, whole(it.step), cell, clock(it.time, run)];
  };
  const choice = choiceOf(run);
  const command = choice?.state === "saved" && element("code", "", `flockstep checkpoint export RUN --step ${choice.step}`);
  const doubt = run.store_error && run.checkpoints.length > 0 &&
    `The store cannot be read (${run.store_error}). These were saved, and some may have been deleted since.`;
  fill(byId("take"), doubt && element("p", "", doubt), command && element("p", "", `Take step ${whole(choice.step)}, ${choice.why}: `, command));
  fill(byId("checkpoints"), table([["Step"], ["State", "words"], ["Time", "number dim"]], run.checkpoints.map(row), run.end ? "None" : "None yet"));
}
