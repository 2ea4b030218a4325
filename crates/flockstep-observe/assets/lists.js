// The events, the queues, and how the run is set up.

function drawEvents(run) {
  const withTone = tone => note => ({ ...note, tone });
  const events = [...run.notes, ...run.patches.map(withTone("violet patch")), ...run.faults.map(withTone("red fault"))];
  events.sort((a, b) => a.time - b.time).reverse();
  const row = note => {
    const words = element("div", "", note.tone ? key(gist(note), note.tone) : gist(note), detailOf(note));
    return [note.time, clock(note.time, run), whole(note.step), words];
  };
  fill(byId("events"), table([["Time", "dim"], ["Step", "number dim"], ["Event", "words"]], events.map(row), "Nothing has happened"));
}

function drawQueues({ usage, live }) {
  const depth = tasks => (live && !live.is_last ? whole(tasks) : NONE);
  const mean = (seconds, tasks) => (tasks ? duration(seconds) : NONE);
  const columns = [["Priority"], ...["Queued", "Running", "Mean wait", "Mean run"].map(name => [name, "number"])];
  const row = it => [it.priority, it.priority, depth(it.queued), depth(it.running), mean(it.wait, it.tasks), mean(it.run, it.tasks)];
  fill(byId("queues"), table(columns, usage.queues.map(row), "Not measured"));
}

function drawSetup({ setup, end }, workers) {
  const { exchange, shared, planned_memory, good_audits, audited, unaudited, evicted } = setup;
  const peak = workers.reduce((most, worker) => Math.max(most, worker.peak_memory ?? 0), 0);
  const facts = Object.entries({
    Exchange: exchange && `${exchange[0]} (${exchange[1]})`,
    Optimizer: shared && joined(
      `shared out among ${counted(shared.holders, "worker")}, in ${counted(shared.copies, "copy", "copies")}`,
      shared.hosts < 2 && "a lost host can take the run back to a checkpoint",
      shared.lost > 0 && `${whole(shared.lost)} of the holders lost since`,
    ),
    Memory: joined(peak && `${bytes(peak)} at the peak`, planned_memory && `at least ${bytes(planned_memory)} a worker, beside activations`),
    Audits: joined(unaudited && `none now: ${unaudited}`, audited != null && `${whole(good_audits)} good, the last of step ${whole(audited)}`),
    "Kept out": evicted.join("; "),
    Digest: end?.summary?.digest,
  }).filter(([, words]) => words);
  const list = element("dl", "", ...facts.flatMap(([name, words]) => [element("dt", "dim", name), element("dd", "words", words)]));
  fill(byId("setup"), facts.length ? list : element("p", "empty", "Nothing is known yet"));
}
