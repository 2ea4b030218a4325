// The workers, with those that need attention first.

const PHASES = Object.entries({
  data: "amber", compute: "blue", waiting: "faint", communication: "violet", update: "green", other: "grey",
});
/** The order of the rows. */
const STATES = ["silent", "awaited", "suspect", "evicted", "left", "slow", "healing", "joining", "ready", "dismissed"];
/** A worker is slow if a micro-batch takes it this many times as long as it takes most. */
const SLOW = 1.5;
/** Any more that have gone come last, so that old losses do not bury the workers of today. */
const GONE_FIRST = 4;
const [FEW_ROWS, MOST_ROWS] = [12, 1024];

let showsAllWorkers = false;

const hasGone = ({ state }) => ["left", "evicted", "dismissed"].includes(state);
const stepTime = spent => sum(PHASES.map(([phase]) => spent[phase]));

/** Each worker with its figures, and with the state that the page gives it, in the order of the rows. */
function workersOf({ workers, usage, live, end }) {
  const isRecent = live && !live.is_last;
  const all = Object.entries(workers).map(([id, worker]) => {
    const spent = isRecent && hasGone(worker) ? undefined : usage.workers[id];
    const each = spent?.micro_batches ? (spent.data + spent.compute) / spent.micro_batches : NaN;
    return { ...worker, id: +id, spent, each, work: spent ? spent.micro_batches * (isRecent ? 1 : spent.steps) : 0 };
  });
  const times = all.map(worker => worker.each).filter(Number.isFinite).sort((a, b) => a - b);
  const [usual, work] = [times[Math.floor((times.length - 1) / 2)], sum(all.map(worker => worker.work))];
  const silent = new Set(live?.status?.silent);
  // A worker that hangs still sends its heartbeats, so only the scheduler's words name it.
  const awaited = new Set(!end && live?.status?.state.match(/^waiting for workers? (\d+(?:, \d+)*)/)?.[1].split(", ").map(Number) || []);
  const stateOf = worker => {
    if (hasGone(worker)) return worker.state;
    if (silent.has(worker.id)) return "silent";
    if (awaited.has(worker.id)) return "awaited";
    if (worker.suspect) return "suspect";
    if (worker.state === "ready" && worker.each > SLOW * usual) return "slow";
    return end ? "dismissed" : worker.state;
  };
  const shown = all.map(worker => ({ ...worker, isReady: worker.state === "ready", state: stateOf(worker), share: worker.work / work }));
  const rank = worker => STATES.indexOf(worker.state);
  const within = (a, b) => (a.went ? b.went[0] - a.went[0] : a.state === "slow" ? b.each - a.each : 0);
  shown.sort((a, b) => rank(a) - rank(b) || within(a, b) || a.id - b.id);
  const older = shown.filter(worker => worker.went).slice(GONE_FIRST);
  return [...shown.filter(worker => !older.includes(worker)), ...older];
}

function stack(spent) {
  const parts = PHASES.filter(([phase]) => spent[phase] > 0).map(([phase, tone]) => {
    const [part, share] = [element("div", tone), spent[phase] / stepTime(spent)];
    part.style.flexGrow = 1000 * share;
    part.title = `${phase}: ${duration(spent[phase])}, ${percent(share)}`;
    return part;
  });
  return element("div", "stack", ...parts);
}

/** Each column's heading, its class, and its cell for a worker. One with no cell at all is left out. */
const WORKER_COLUMNS = [
  ["Worker", "name", ({ id }) => String(id)],
  ["State", "bare", ({ state }) => pill(state)],
  ["Device", "words bare", ({ device }) => device],
  ["Peak memory", "number", ({ peak_memory }) => peak_memory && bytes(peak_memory)],
  ["Optimizer share", "number", ({ holds }) => holds != null && bytes(holds)],
  ["Last good audit", "number", ({ audited }) => audited && `step ${whole(audited[0])}, by ${audited[1]}`],
  ["A micro-batch", "number", ({ each }) => Number.isFinite(each) && duration(each)],
  ["Work", "number", ({ spent, share }) => spent && percent(share)],
  ["A step", "number", ({ spent }) => spent && duration(stepTime(spent))],
  ["Where its time goes", "wide bare", ({ spent, went }) => (went ? dim(went[1].split("\n")[0]) : spent && stack(spent))],
];

function drawWorkers(workers) {
  const count = state => workers.filter(worker => worker.state === state).length;
  const tally = STATES.filter(count).map(state => `${whole(count(state))} ${state}`);
  fill(byId("tally"), joined(...tally));
  const shown = workers.slice(0, showsAllWorkers ? MOST_ROWS : FEW_ROWS);
  const columns = WORKER_COLUMNS.filter(([, , cell]) => shown.some(cell));
  const rows = shown.map(worker => [worker.id, ...columns.map(([, , cell]) => cell(worker))]);
  fill(byId("workers"), table(columns, rows, "No worker has joined"));
  const more = workers.length > MOST_ROWS ? `Show the first ${whole(MOST_ROWS)}` : `Show all ${whole(workers.length)}`;
  byId("more").hidden = workers.length <= FEW_ROWS;
  fill(byId("more"), showsAllWorkers ? `Show the first ${FEW_ROWS}` : more);
}
