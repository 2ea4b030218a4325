// Gets the data: from the page itself if it is a report, and else from the run, for as long as the tab is open.

/** The run waits at its end until each tab that it knows by such a number has been told. */
const TAB = crypto.getRandomValues(new Uint32Array(1))[0];
const SILENCE = "The run does not answer. If it has ended, `flockstep report` shows it. This page goes on if it resumes.";

const pause = milliseconds => new Promise(resume => setTimeout(resume, milliseconds));

/** The run's data after `wait` seconds, or at once when it ends. Otherwise "refused", or nothing. */
async function ask(wait) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  try {
    const response = await fetch(`data.json?tab=${TAB}&wait=${wait}`, { headers, signal: AbortSignal.timeout(12000) });
    return response.status === 401 ? "refused" : await response.json();
  } catch {
    return null;
  }
}

function tokenFromUser() {
  byId("login").hidden = false;
  fill(byId("refusal"), sessionStorage.getItem("token") && "That is not this run's token.");
  return new Promise(resolve => {
    byId("login").onsubmit = event => {
      event.preventDefault();
      const token = byId("token").value.trim();
      if (!/^view-[0-9a-f]{64}$/.test(token)) return fill(byId("refusal"), "A token starts with view-. Nothing was sent.");
      sessionStorage.setItem("token", token);
      resolve();
    };
  });
}

async function follow() {
  announce("grey", "Asking the run how it is…");
  for (let failures = 0, wait = 0; ; ) {
    const answer = await ask(wait);
    wait = answer?.live ? (document.hidden ? 4 : 1) : 0;
    failures = answer ? 0 : failures + 1;
    if (answer === "refused") {
      runs = [];
      draw();
      await tokenFromUser();
    } else if (answer) {
      [runs, byId("login").hidden] = [[answer], true];
      draw();
      if (answer.live.is_last) await pause(1000);
    } else {
      // One failure may be only a scheduler that hands over, to another or to its launcher.
      if (failures > 1) showSilence();
      await pause(failures > 1 ? 1000 : 250);
    }
  }
}

function showSilence() {
  runs.forEach(run => (run.isOffline = true));
  if (runs.length) return draw();
  if (!byId("login").hidden) return fill(byId("refusal"), SILENCE);
  announce("amber", SILENCE);
}

/** What the page says while it has no run to draw. */
function announce(tone, words) {
  Object.assign(byId("banner"), { hidden: false, className: tone });
  fill(byId("banner"), element("p", "", words));
}

if (byId("data").textContent) {
  runs = JSON.parse(byId("data").textContent);
  draw();
} else {
  follow();
}
