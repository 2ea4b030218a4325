// Draws a run: from the data in the page if it is a report, and else from the scheduler.
"use strict";

const PHASES = Object.entries({
  data: "amber", compute: "blue", waiting: "faint", communication: "violet", update: "green", other: "grey",
});
const TONES = {
  finished: "blue", failed: "red", left: "red", stopped: "grey", unfinished: "grey", offline: "grey", dismissed: "grey",
  abandoned: "grey", waiting: "amber", joining: "amber", healing: "amber", silent: "amber", writing: "amber",
};
const MOST_ROWS = 256;

const key = (name, tone) => element("span", `key ${tone}`, name);
const pill = state => element("span", `pill ${TONES[state] ?? "green"}`, state);
const sum = values => values.reduce((all, value) => all + value, 0);
const hasGone = ({ state }) => state === "left" || state === "dismissed";
const stepTime = spent => sum(PHASES.map(([phase]) => spent[phase]));

let shown = null;
let isOffline = false;
/** Until the user chooses, a loss that spans two decades gets a log scale. */
let wantsLog = null;

function draw(run = shown) {
  if (!(shown = run)) return;
  [byId("run").hidden, byId("login").hidden] = [false, true];
  drawHeader(run);
  drawFigures(run);
  drawCurves(run);
  drawWorkers(run);
  drawLists(run);
}

function drawHeader({ name, workload, end, now, status, epoch }) {
  const said = end?.how ?? (isOffline ? "offline" : now === null ? "unfinished" : status?.state ?? "starting");
  const state = said.startsWith("waiting") ? "waiting" : said;
  const digest = end?.summary && `digest ${end.summary.digest}`;
  document.title = `${name} · ${state} · Flockstep`;
  byId("name").textContent = name;
  byId("state").replaceWith(Object.assign(pill(state), { id: "state" }));
  const about = [workload !== "default" && workload, `epoch ${whole(epoch + 1)}`, digest];
  byId("about").textContent = about.filter(Boolean).join(" · ");
  const textContent = {
    waiting: `The run is ${said}.`,
    failed: end?.cause,
    offline: "The scheduler does not answer, and this is the last that it said. If the run has ended, `report` shows all of it.",
  }[state];
  Object.assign(byId("banner"), { textContent, hidden: !textContent, className: TONES[state] });
}

function drawFigures(run) {
  const isLive = run.now !== null && !run.end && !isOffline;
  const waits = isLive && run.status?.state.startsWith("waiting");
  const recent = run.throughput[1].slice(-20);
  const lately = waits ? NaN : recent.length / sum(recent.map(point => 1 / point[2]));
  const left = ((run.total_steps - run.step) * (run.samples / run.commits)) / lately;
  const workers = Object.values(run.workers);
  const ready = workers.filter(worker => worker.state === "ready").length;
  const coming = workers.filter(worker => !hasGone(worker)).length - ready;
  const speed = isLive ? lately : run.samples / run.seconds;
  const peak = workers.reduce((most, worker) => Math.max(most, worker.peak_memory ?? 0), 0);
  const figure = (name, value, more = "") =>
    element("div", "", element("div", "dim", name), element("b", "", value), element("span", "dim", more));
  byId("figures").replaceChildren(
    figure("Step", whole(run.step), run.total_steps ? `of ${run.total_steps < 1e5 ? whole(run.total_steps) : rate(run.total_steps)}` : ""),
    figure("Loss", number(run.loss[0])),
    figure("Samples a second", rate(speed)),
    ...(run.count > run.samples ? [figure("Tokens a second", rate((speed * run.count) / run.samples))] : []),
    ...(peak ? [figure("Peak device memory", bytes(peak))] : []),
    figure("Workers", whole(ready), coming ? `and ${coming} coming` : ""),
    figure("Faults", whole(run.fault_count)),
    figure("Time", duration(run.seconds + (isLive ? Math.max(run.now - (run.time ?? run.now), 0) : 0)), isLive && left > 0 ? `${duration(left)} left` : ""),
  );
  byId("done").style.width = `${(100 * run.step) / (run.total_steps || Infinity)}%`;
}

function drawCurves(run) {
  const options = { last: run.step, faults: run.faults };
  const curves = new Map([["loss", [{ name: "training", tone: "blue", points: run.loss[1] }]]]);
  for (const [source, name, tone] of [[run.metrics, "training", "blue"], [run.evaluations, "evaluation", "amber"]]) {
    for (const [metric, [latest, points]] of Object.entries(source)) {
      curves.set(metric, [...(curves.get(metric) ?? []), { name, tone, points, latest }]);
    }
  }
  const legend = series =>
    series.map(({ name, tone, latest }) => key(latest == null ? name : `${name} ${number(latest)}`, tone));
  const [loss, means] = [curves.get("loss"), run.loss[1].map(point => point[2])];
  const [least, most] = [Math.min(...means), Math.max(...run.loss[1].map(point => point[4]))];
  const log = (byId("log").ariaPressed = wantsLog ?? (least > 0 && most > 100 * least));
  curves.delete("loss");
  byId("loss-legend").replaceChildren(...legend(loss), ...(run.faults.length ? [key("fault", "red")] : []));
  chart(byId("loss"), loss, { ...options, log });
  const speed = [{ name: "samples a second", tone: "green", points: run.throughput[1] }];
  chart(byId("throughput"), speed, { ...options, rates: true });

  // Cards stay, so that a tooltip outlasts a refresh. All are laid out before any is measured.
  const cards = byId("curves").children;
  while (cards.length > curves.size) cards[0].remove();
  while (cards.length < curves.size) {
    byId("curves").append(element("section", "card", element("h2"), element("div", "chart")));
  }
  [...curves].forEach(([metric, series], at) => {
    cards[at].firstChild.replaceChildren(metric, element("span", "legend", ...legend(series)));
    chart(cards[at].lastChild, series, options);
  });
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

function drawWorkers({ workers, usage, status, now, end }) {
  const isGone = ([, worker]) => hasGone(worker);
  const all = Object.entries(workers).sort((a, b) => isGone(a) - isGone(b));
  const spentBy = entry => (now !== null && isGone(entry) ? undefined : usage.workers[entry[0]]);
  const work = spent => (spent ? spent.micro_batches * (now === null ? spent.steps : 1) : 0);
  const total = sum(all.map(entry => work(spentBy(entry))));
  const rows = all.slice(0, MOST_ROWS).map(entry => {
    const [[id, worker], spent] = [entry, spentBy(entry)];
    return [
      id,
      pill(status?.silent.includes(+id) ? "silent" : end && !isGone(entry) ? "dismissed" : worker.state),
      worker.device,
      spent ? duration((spent.data + spent.compute) / spent.micro_batches) : NONE,
      spent ? percent(work(spent) / total) : NONE,
      spent ? duration(stepTime(spent)) : NONE,
      spent ? stack(spent) : element("span", "dim", worker.reason),
    ];
  });
  if (all.length > MOST_ROWS) rows.push([`and ${whole(all.length - MOST_ROWS)} more`]);
  const columns = [["Worker"], ["State"], ["Device", "words"], ["A micro-batch", "number"],
    ["Share", "number"], ["A step", "number"], ["Where its time goes", "wide"]];
  byId("workers").replaceChildren(table(columns, rows, "No worker has joined"));
}

function drawLists({ faults, notes, usage, checkpoints, now }) {
  const when = time => clock(time, now ?? Infinity);
  const events = [...notes, ...faults.map(fault => ({ ...fault, text: key(fault.text, "red") }))];
  events.sort((a, b) => a.time - b.time).reverse();
  byId("events").replaceChildren(table(
    [["Time", "dim"], ["Step", "number dim"], ["", "words"]],
    events.map(({ time, step, text }) => [when(time), whole(step), text]),
    "Nothing has happened",
  ));
  const [depth, mean] = [it => (now === null ? NONE : whole(it)), (it, tasks) => (tasks ? duration(it) : NONE)];
  byId("queues").replaceChildren(table(
    [["Priority"], ...["Queued", "Running", "Mean wait", "Mean run"].map(name => [name, "number"])],
    usage.queues.map(it => [it.priority, depth(it.queued), depth(it.running), mean(it.wait, it.tasks), mean(it.run, it.tasks)]),
    "Not measured",
  ));
  byId("checkpoints").replaceChildren(table(
    [["Step"], ["State"], ["Took", "number"], ["Time", "number dim"]],
    checkpoints.toReversed().map(it => [whole(it.step), pill(it.state), duration(it.seconds), when(it.time)]),
    "None yet",
  ));
}

async function refresh() {
  const token = sessionStorage.getItem("token");
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  const response = await fetch("data.json", { headers, signal: AbortSignal.timeout(8000) }).catch(() => null);
  if (response?.status === 401) {
    [byId("run").hidden, byId("login").hidden, shown] = [true, false, null];
    byId("refusal").textContent = token ? "That is not this run's token." : "";
    return;
  }
  const run = response?.ok ? await response.json().catch(() => null) : null;
  isOffline = !run;
  setTimeout(poll, 1000);
  // To draw again would drop the text that the user has selected.
  if (getSelection().isCollapsed) draw(run ?? shown);
}

const poll = () => (document.hidden && shown ? setTimeout(poll, 1000) : refresh());

byId("login").onsubmit = event => {
  event.preventDefault();
  const token = byId("token").value.trim();
  if (!/^view-[0-9a-f]{64}$/.test(token)) {
    byId("refusal").textContent = "A token starts with view-. Nothing was sent.";
    return;
  }
  sessionStorage.setItem("token", token);
  refresh();
};
byId("log").onclick = ({ target }) => {
  wantsLog = target.ariaPressed !== "true";
  draw();
};
byId("theme").onclick = () => {
  const { style } = document.documentElement;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
};
addEventListener("resize", () => draw());
byId("phases").append(...PHASES.map(([phase, tone]) => key(phase, tone)));
if (byId("data").textContent) draw(JSON.parse(byId("data").textContent));
else poll();
