//! When evaluations are due, what the head's has found, and what the run makes of that.
//!
//! An evaluation that is fixed by its step *counts*: the next commit records it in its head, and
//! gives it to the workload. Until then it is made again by any scheduler that lacks it. So no
//! kill and no resume changes what follows from it.

use std::collections::BTreeMap;
use std::time::Duration;

use flockstep_core::config::Best;
use flockstep_core::{Lead, derive_seed};

use super::history::History;

pub(super) type Metrics = BTreeMap<String, f64>;

#[derive(Debug, Default)]
pub(super) struct Evaluations {
    due: bool,
    last: Duration,
    /// The metrics of the head, if it has been evaluated. They need not be finite.
    result: Option<Metrics>,
}

/// Those that JSON can hold.
pub(super) fn finite(metrics: &Metrics) -> Metrics {
    metrics.iter().filter(|(_, it)| it.is_finite()).map(|(name, &it)| (name.clone(), it)).collect()
}

fn counts(history: &History) -> bool {
    let config = history.config();
    config.evaluates_at_fixed_steps()
        && config.eval_every.is_some_and(|every| every.falls_on(&history.head()))
}

impl Evaluations {
    pub(super) fn is_due(&self) -> bool {
        self.due && self.result.is_none()
    }

    pub(super) fn want(&mut self) {
        self.due = true;
    }

    pub(super) fn is_done(&self) -> bool {
        self.result.is_some()
    }

    /// The finite metrics of the head, of which there are none until it is evaluated.
    pub(super) fn metrics(&self) -> Metrics {
        self.result.as_ref().map(finite).unwrap_or_default()
    }

    /// An adopted head on the interval is evaluated again, unless it comes from the `saved` step
    /// and nothing follows from its metrics.
    pub(super) fn adopt(&mut self, history: &History, saved: u64, now: Duration) {
        let (head, config) = (history.head(), history.config());
        let on_interval = config.eval_every.is_some_and(|every| every.falls_on(&head));
        let matters = config.keep_best.is_some() || history.model().outline.reads.is_some();
        *self =
            Self { due: on_interval && (head.step > saved || matters), last: now, result: None };
    }

    pub(super) fn after_commit(&mut self, history: &History, now: Duration) {
        let every = history.config().eval_every;
        self.due = every.is_some_and(|every| every.is_due(&history.head(), now - self.last));
        self.result = None;
    }

    /// Takes the head's `metrics`. It is an error if one is missing that the run needs.
    pub(super) fn conclude(
        &mut self,
        metrics: Metrics,
        history: &History,
        now: Duration,
    ) -> Result<(), String> {
        self.last = now;
        let metrics = self.result.insert(metrics);
        let best = history.config().keep_best.iter().map(|best| ("--keep-best", best.metric()));
        let reads = history.model().outline.reads.iter().flatten();
        let mut needed = best.chain(reads.map(|name| ("the workload's schedule", name.as_str())));
        needed.find(|(_, name)| !metrics.contains_key(*name)).map_or(Ok(()), |(who, name)| {
            let names = Vec::from_iter(metrics.keys().cloned()).join(", ");
            Err(format!("{who}: no metric is called {name} (there are {names})"))
        })
    }

    /// A workload with no validation data of the run's may measure the head by itself.
    pub(super) fn take_from_workload(&mut self, metrics: Metrics, history: &History) {
        if history.model().outline.validation.is_empty() {
            self.result = Some(metrics);
        }
    }

    /// What the next commit gives the workload.
    pub(super) fn for_workload(&self, history: &History) -> Option<Metrics> {
        self.result.clone().filter(|_| counts(history) && history.model().outline.reads.is_some())
    }

    /// The lead of the next commit's head.
    pub(super) fn lead(&self, history: &History) -> Option<Lead> {
        let (config, by) = (history.config(), history.config().keep_best.as_ref()?);
        let before = lead_before(by, history);
        let Some(metrics) = self.result.as_ref().filter(|_| counts(history)) else {
            return Some(before);
        };
        let score = by.score(metrics);
        Some(match score > before.score.map(|score| score + config.min_delta) {
            true => Lead { score, waited: 0, ..before },
            false => Lead { waited: before.waited.saturating_add(1), ..before },
        })
    }

    /// Whether the head's evaluation may be the best so far.
    pub(super) fn may_be_best(&self, history: &History) -> bool {
        let both = history.config().keep_best.as_ref().zip(self.result.as_ref());
        both.is_some_and(|(by, metrics)| by.score(metrics) > lead_before(by, history).score)
    }

    /// Why the run ends at its head, if it is out of `--patience`.
    pub(super) fn out_of_patience(&self, history: &History) -> Option<String> {
        let (config, Lead { waited, .. }) = (history.config(), self.lead(history)?);
        let metric = config.keep_best.as_ref()?.metric();
        (waited >= config.patience? && self.is_done() && counts(history))
            .then(|| format!("{metric} has not improved in the last {waited} of its evaluations"))
    }
}

fn lead_before(by: &Best, history: &History) -> Lead {
    let workload = history.patches().in_force(history.step()).start();
    let of = derive_seed(workload, &by.to_string(), &[]);
    history.head().lead.filter(|lead| lead.of == of).unwrap_or(Lead { of, score: None, waited: 0 })
}
