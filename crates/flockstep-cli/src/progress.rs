//! What the user sees of a run: a bar on a terminal, and otherwise a line now and then.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use flockstep_core::rewind::Steps;
use flockstep_core::{Event, Port};
use flockstep_launch::log_format;
use flockstep_launch::wording;
use flockstep_run::run_dir::Record;
use flockstep_run::{Notice, outcome};
use indicatif::{HumanBytes, ProgressBar, ProgressDrawTarget, ProgressStyle};
use parking_lot::Mutex;
use tracing::Level;

use super::logging;

const BAR_EVERY: Duration = Duration::from_millis(100);
const LINE_EVERY: Duration = Duration::from_secs(5);
/// Speed is measured over the steps of about this long.
const WINDOW: Duration = Duration::from_secs(20);

/// Shows the notices of the run in `run_dir`.
pub(super) fn show(run_dir: PathBuf) -> Port<Notice> {
    let progress = Mutex::new(Progress {
        run_dir,
        began: Instant::now(),
        bar: None,
        total_steps: None,
        speed: Speed::default(),
        left_out: Vec::new(),
        passed_over: None,
        shown: None,
        peak_memory: 0,
        not_finite: BTreeMap::new(),
    });
    Port::new(move |notice| progress.lock().show(notice))
}

/// Prints a line. Training does not depend on anyone reading it.
pub(super) fn print(line: &str) {
    drop(io::stdout().write_all(log_format::line(Level::INFO, line).as_bytes()));
}

struct Progress {
    run_dir: PathBuf,
    began: Instant,
    bar: Option<ProgressBar>,
    /// Known once the current scheduler has started training.
    total_steps: Option<u64>,
    speed: Speed,
    /// The steps whose data rewinds leave out, in order. They take no time.
    left_out: Vec<Steps>,
    /// Such a step, until its commit.
    passed_over: Option<u64>,
    shown: Option<Instant>,
    /// The most that any worker has used on its device.
    peak_memory: u64,
    /// Those metrics of the latest evaluation, which a summary leaves out.
    not_finite: BTreeMap<String, f64>,
}

impl Progress {
    fn show(&mut self, notice: Notice) {
        let event = match notice {
            Notice::Event(event) => event,
            Notice::Warning(warning) => return self.above_bar(|| logging::warn(&warning)),
            Notice::Note(note) => return self.above_bar(|| print(&note)),
            Notice::Dashboard { url, has_secret } => {
                let hint = if has_secret { " (`token` prints what opens it)" } else { "" };
                return self.above_bar(|| print(&format!("the dashboard is at {url}{hint}")));
            }
            Notice::Draining => {
                let hint = if self.bar.is_some() { " (Ctrl-C again to skip that)" } else { "" };
                return self
                    .above_bar(|| print(&format!("stopping: saving the latest step{hint}")));
            }
            Notice::Alive => return,
        };
        let mut say: fn(&str) = print;
        if let Event::Evaluated { metrics, .. } = &event {
            self.not_finite = metrics.clone();
            self.not_finite.retain(|_, value| !value.is_finite());
            if !self.not_finite.is_empty() {
                say = logging::warn;
            }
        }
        if let Some(line) = wording::describe(&event, self.total_steps.is_some()) {
            self.above_bar(|| say(&line));
        }
        if outcome(&event).is_some() {
            self.bar.take().inspect(ProgressBar::finish_and_clear);
        }
        match event {
            Event::SchedulerStarted { .. } => self.total_steps = None,
            Event::TrainingStarted { step, total_steps } => self.start(step, total_steps),
            Event::Merged { total_steps, .. } => {
                self.total_steps = Some(total_steps);
                self.bar.iter().for_each(|bar| bar.set_length(total_steps));
            }
            Event::StepLeftOut { step } => self.passed_over = Some(step),
            Event::MemoryPeaked { bytes, .. } => self.peak_memory = self.peak_memory.max(bytes),
            Event::StepCommitted { step, loss, samples, count, workers, .. } => {
                self.advance(step, loss, [samples, count], workers);
            }
            Event::RunFinished { mut summary, note } => {
                summary.evaluation.append(&mut self.not_finite);
                let took = self.began.elapsed();
                print(&wording::conclude(&summary, note.as_deref(), &self.run_dir, took));
            }
            _ => {}
        }
    }

    fn above_bar(&self, print: impl FnOnce()) {
        match &self.bar {
            Some(bar) => bar.suspend(print),
            None => print(),
        }
    }

    fn start(&mut self, step: u64, total_steps: u64) {
        self.total_steps = Some(total_steps);
        self.speed = Speed::default();
        self.speed.record(Instant::now(), [0; 3]);
        let record = Record::read(&self.run_dir).ok().flatten();
        self.left_out = record.map_or(Vec::new(), |it| it.patches.skipped().collect());
        self.left_out.sort_by_key(|steps| steps.0);
        if self.bar.is_none() && io::stdout().is_terminal() && !log_format::is_json() {
            let style = ProgressStyle::with_template("{wide_bar:.cyan/dim} {pos}/{len}  {msg}");
            let style =
                style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("━╸─");
            let bar = ProgressBar::with_draw_target(None, ProgressDrawTarget::stdout());
            // A dumb terminal draws no bar, and gets the plain lines.
            self.bar = Some(bar.with_style(style)).filter(|bar| !bar.is_hidden());
        }
        if let Some(bar) = &self.bar {
            bar.set_length(total_steps);
            bar.set_position(step);
        }
    }

    fn advance(&mut self, step: u64, loss: Option<f64>, [samples, tokens]: [u64; 2], workers: u32) {
        let (now, total) = (Instant::now(), self.total_steps.unwrap_or(step));
        if self.passed_over.take() != Some(step) {
            self.speed.record(now, [1, samples, tokens]);
        }
        let every = if self.bar.is_some() { BAR_EVERY } else { LINE_EVERY };
        if step < total && self.shown.is_some_and(|shown| now - shown < every) {
            return;
        }
        self.shown = Some(now);
        let mut figures =
            Vec::from_iter(loss.map(|loss| format!("loss {}", wording::number(loss))));
        figures.push(wording::counted(workers.into(), "worker", "workers"));
        if self.peak_memory > 0 {
            figures.push(format!("peak {}", HumanBytes(self.peak_memory)));
        }
        if let Some([steps, samples, tokens]) = self.speed.per_second() {
            figures.push(format!("{} samples/s", wording::rate(samples)));
            // A loss that counts more than the samples counts their tokens.
            figures
                .extend((tokens > samples).then(|| format!("{} tokens/s", wording::rate(tokens))));
            let left = steps_to_train(step, total, &self.left_out) as f64 / steps;
            let left = Duration::try_from_secs_f64(left).ok();
            let left = left.filter(|_| step < total);
            figures.extend(left.map(|left| format!("{} left", wording::time(left))));
        }
        match &self.bar {
            Some(bar) => {
                bar.set_position(step);
                bar.set_message(figures.join("  "));
            }
            None => print(&format!("step {step}/{total}  {}", figures.join("  "))),
        }
    }
}

/// The steps after `step`, but for those `left_out`, which are in order and may overlap.
fn steps_to_train(step: u64, total: u64, left_out: &[Steps]) -> u64 {
    let (mut left, mut from) = (total.saturating_sub(step), step);
    for &Steps(first, last) in left_out {
        left -= last.min(total).saturating_sub(first.saturating_sub(1).max(from));
        from = from.max(last);
    }
    left
}

/// The recent speed of a run, in bounded memory however quick its steps are.
#[derive(Debug, Default)]
struct Speed {
    /// Times, each with the steps, the samples and the tokens so far. The last is the latest.
    marks: VecDeque<(Instant, [u64; 3])>,
}

impl Speed {
    fn record(&mut self, now: Instant, more: [u64; 3]) {
        let before = self.marks.back().map_or([0; 3], |mark| mark.1);
        let totals = std::array::from_fn(|at| before[at].saturating_add(more[at]));
        let count = self.marks.len();
        if count >= 2 && self.marks[count - 1].0 - self.marks[count - 2].0 < WINDOW / 20 {
            self.marks.pop_back();
        }
        self.marks.push_back((now, totals));
        while self.marks.len() > 2 && now - self.marks[1].0 >= WINDOW {
            self.marks.pop_front();
        }
    }

    /// Steps, samples and tokens.
    fn per_second(&self) -> Option<[f64; 3]> {
        let (first, last) = (self.marks.front()?, self.marks.back()?);
        let seconds = Some((last.0 - first.0).as_secs_f64()).filter(|seconds| *seconds > 0.0)?;
        Some(std::array::from_fn(|at| last.1[at].saturating_sub(first.1[at]) as f64 / seconds))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_that_are_left_out_take_no_time() {
        let left_out = [Steps(11, 30), Steps(21, 40), Steps(22, 23), Steps(91, 200)];
        assert_eq!(
            [0, 25, 40, 95].map(|step| steps_to_train(step, 100, &left_out)),
            [60, 50, 50, 0]
        );
    }

    #[test]
    fn speed_forgets_a_slow_start_in_bounded_memory() {
        let (start, mut speed) = (Instant::now(), Speed::default());
        speed.record(start, [0; 3]);
        assert_eq!(speed.per_second(), None);
        for step in 1..=60_000 {
            speed.record(start + Duration::from_millis(100_000 + step), [1, 8, 20]);
        }
        assert_eq!(speed.per_second().unwrap().map(f64::round), [1000.0, 8000.0, 20_000.0]);
        assert!(speed.marks.len() < 25);
    }
}
