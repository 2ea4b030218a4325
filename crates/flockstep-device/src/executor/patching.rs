//! Builds the replica that a step's patches call for, and tries new patches out.

use std::panic::{self, AssertUnwindSafe};

use flockstep_core::config::{Interval, Length};
use flockstep_core::message::admin::{PatchKind, Refusal};
use flockstep_core::patch::{
    CLIP_NORM, INTERVALS, InForce, Patch, Patches, RATE, Settings, Switch, WORKLOAD, typed,
};
use flockstep_core::{Config, Factory, Revision, Tensor, WorkloadError};

use super::replica::Replica;

pub(super) struct Builder {
    pub(super) config: Config,
    pub(super) factory: Factory,
}

type Verdict = Result<(PatchKind, Option<Box<Switch>>), Refusal>;

impl Builder {
    /// The replica for `target`, made from the `old` one. Unless it is to `keep_state`, the caller
    /// loads one. An old workload is dropped before a new one is built, as both may not fit.
    pub(super) fn refit(
        &mut self,
        old: Option<Replica>,
        target: InForce,
        keep_state: bool,
    ) -> Result<Replica, WorkloadError> {
        // Once only: to look for GPUs may start an interpreter, and a worker keeps its device.
        self.factory.place(&mut self.config)?;
        let mut replica = match old {
            Some(replica) if replica.in_force.start() == target.start() => replica,
            old => {
                let weights =
                    old.filter(|_| keep_state).map(|mut old| old.built.workload.weights());
                let weights = weights.transpose()?;
                let mut replica = self.build(&target, Settings::new())?;
                verify(&replica, &self.config)?;
                weights.map_or(Ok(()), |weights| replica.inherit(weights))?;
                replica
            }
        };
        let warm = warm_settings(&replica, &target);
        if warm != replica.warm {
            let state = keep_state.then(|| replica.built.workload.snapshot()).transpose()?;
            let (before, held) = (replica.built.revision.clone(), replica.held.take());
            drop(replica);
            replica = self.build(&target, warm)?;
            if let Some(files) = before.edited(&replica.built.revision) {
                let cause = format!("{files} changed during the run, which cannot rebuild from it");
                return Err(WorkloadError::Usage(cause));
            }
            held.map_or(Ok(()), |units| replica.hold(units))?;
            state.map_or(Ok(()), |state| replica.load(state))?;
        }
        tune(&mut replica, target).map_err(WorkloadError::Failed)?;
        Ok(replica)
    }

    fn build(&self, target: &InForce, warm: Settings) -> Result<Replica, WorkloadError> {
        let mut config = self.config.clone();
        if let Some(Patch { settings, switch, .. }) = &target.origin {
            (config.workload, config.init) = (settings.get(WORKLOAD).cloned(), None);
            config.set = self.factory.select(config.workload.as_deref())?.default_settings()?;
            let own = settings.iter().filter(|(key, _)| !is_the_runtimes(key));
            config.set.extend(own.map(|(key, text)| (key.clone(), typed(text))));
            config.schedule_length =
                Some(match switch.as_ref().map_or(config.length, |s| s.length) {
                    Length::Steps(steps) => {
                        Length::Steps(steps.saturating_sub(target.start()).max(1))
                    }
                    epochs => epochs,
                });
        }
        config.set.extend(warm.iter().map(|(key, text)| (key.clone(), typed(text))));
        Replica::new(self.factory.build(&config)?, &config, target.clone(), warm)
    }

    /// What `patch` would take. The replica is left as it was, and may be in the middle of a step,
    /// so any workload that must be built stands beside it for a moment.
    pub(super) fn vet(&self, replica: &mut Replica, patches: &Patches, patch: Patch) -> Verdict {
        let target = patches.with(patch.clone()).in_force(patch.step + 1);
        let own = replica.in_force.clone();
        let verdict = panic::catch_unwind(AssertUnwindSafe(|| {
            if target.start() == own.start() {
                return Ok((self.try_on(replica, &patch.settings, target)?, None));
            }
            let mut other = self.build(&target, Settings::new()).map_err(rejected)?;
            if !patch.settings.contains_key(WORKLOAD) {
                return Ok((self.try_on(&mut other, &patch.settings, target)?, None));
            }
            let (revision, outline) = (other.built.revision.clone(), other.built.spec.outline());
            let mut rest = patch.settings;
            rest.retain(|key, _| is_the_runtimes(key));
            self.try_on(&mut other, &rest, target)?;
            let switch = Switch::new(revision, outline, self.config.length);
            Ok((inheritance(replica, &mut other)?, Some(Box::new(switch))))
        }));
        tune(replica, own).map_err(Refusal::Rejected)?;
        verdict.unwrap_or_else(|_| Err(rejected("the workload panicked; see its worker's log")))
    }

    fn try_on(
        &self,
        replica: &mut Replica,
        settings: &Settings,
        target: InForce,
    ) -> Result<PatchKind, Refusal> {
        let kinds: Result<Vec<_>, _> = settings.keys().map(|key| kind_of(key, replica)).collect();
        let is_timed = |text: &String| matches!(text.parse(), Ok(Interval::Time(_)));
        if replica.built.spec.reads.is_some() && settings.get("eval-every").is_some_and(is_timed) {
            return Err(rejected("the workload acts on evaluations, which a time cannot repeat"));
        }
        let (kinds, warm) = (kinds?, warm_settings(replica, &target));
        tune(replica, target.clone()).map_err(Refusal::Rejected)?;
        if !kinds.contains(&PatchKind::Warm) {
            return Ok(PatchKind::Hot);
        }

        let mut trial = self.build(&target, warm).map_err(rejected)?;
        let (old, new) = (&replica.built, &trial.built);
        let free = Vec::from_iter(old.live.keys().chain([CLIP_NORM]).map(str::to_owned));
        let changed = old.revision.differences(&new.revision, &free);
        if !changed.is_empty() || old.spec.outline() != new.spec.outline() {
            let keys = Vec::from_iter(changed.into_iter().map(|difference| difference.key));
            let what = if keys.is_empty() { "validation data".into() } else { keys.join(" and ") };
            return Err(Refusal::RequiresRestart(format!("it would change the run's {what}")));
        }
        if !old.live.keys().eq(new.live.keys()) {
            return Err(rejected("it would change which settings can be patched"));
        }
        let state = replica.built.workload.snapshot().map_err(rejected)?;
        let digest = state.digest();
        trial.load(state).map_err(rejected)?;
        if trial.built.workload.digest().map_err(rejected)? != digest {
            return Err(rejected("the rebuilt workload does not keep the state that it loads"));
        }
        Ok(PatchKind::Warm)
    }
}

/// What the `new` workload would take of the `old` one's model.
fn inheritance(old: &mut Replica, new: &mut Replica) -> Result<PatchKind, Refusal> {
    let old = old.built.workload.weights().map_err(rejected)?;
    let new = &mut new.built.workload;
    let (trained, frozen) =
        (new.snapshot().map_err(rejected)?.model, new.constants().map_err(rejected)?.frozen);
    let namesake =
        |(name, own): (&String, &Tensor)| old.get(name).filter(|theirs| theirs.fits(own));
    // Frozen parameters are never sent, so a joiner could not get the old model's.
    if let Some((name, _)) =
        frozen.iter().find(|&own| namesake(own).is_some_and(|theirs| theirs != own.1))
    {
        return Err(Refusal::RequiresRestart(format!(
            "the new workload freezes {name}, which would lose its trained value: \
             start a new run with --init and this one's model"
        )));
    }
    Ok(PatchKind::Switch {
        tensors: trained.len(),
        inherited: trained.iter().filter_map(namesake).count(),
    })
}

fn rejected(reason: impl ToString) -> Refusal {
    Refusal::Rejected(reason.to_string())
}

fn is_the_runtimes(key: &str) -> bool {
    [RATE, CLIP_NORM, WORKLOAD].contains(&key) || INTERVALS.contains(&key)
}

fn kind_of(key: &str, replica: &Replica) -> Result<PatchKind, Refusal> {
    let built = &replica.built;
    let usable = |key: &str| is_the_runtimes(key) && (key != RATE || built.spec.takes_rate);
    if built.live.is_warm(key) {
        Ok(PatchKind::Warm)
    } else if built.live.is_hot(key) || usable(key) {
        Ok(PatchKind::Hot)
    } else if built.live.is_cold(key) || built.revision.has(key) {
        Err(Refusal::RequiresRestart(format!("the workload does not let {key} change as it runs")))
    } else {
        let general = [RATE, CLIP_NORM].into_iter().chain(INTERVALS).filter(|key| usable(key));
        let known = Vec::from_iter(general.chain(built.live.keys())).join(", ");
        Err(rejected(format_args!("the run has no setting {key} (a patch can change {known})")))
    }
}

fn warm_settings(replica: &Replica, target: &InForce) -> Settings {
    let mut warm = target.settings.clone();
    warm.retain(|key, _| replica.built.live.is_warm(key));
    warm
}

/// Sets all that needs no rebuild. A workload that declares a key of the runtime's has it for itself.
fn tune(replica: &mut Replica, target: InForce) -> Result<(), String> {
    let live = &replica.built.live;
    live.set(|key| target.settings.get(key).map(|text| typed(text)))?;
    let text = |key| target.settings.get(key).filter(|_| !live.is_hot(key) && !live.is_warm(key));
    let rate = text(RATE).map(|text| {
        let rate = text.parse().ok().filter(|rate: &f64| rate.is_finite() && *rate >= 0.0);
        rate.ok_or_else(|| format!("{RATE}={text}: expected a number that is not negative"))
    });
    let clip_norm =
        match text(CLIP_NORM) {
            None => replica.built.spec.clip_norm,
            Some(text) if text == "none" => None,
            Some(text) => {
                let limit = text.parse().ok().filter(|limit: &f32| *limit > 0.0);
                Some(limit.ok_or_else(|| {
                    format!("{CLIP_NORM}={text}: expected a number above 0, or none")
                })?)
            }
        };
    (replica.rate, replica.clip_norm, replica.in_force) = (rate.transpose()?, clip_norm, target);
    Ok(())
}

/// Refuses a workload that is not the one that the run switched to.
fn verify(replica: &Replica, config: &Config) -> Result<(), WorkloadError> {
    let origin = replica.in_force.origin.as_ref();
    let Some(switch) = origin.and_then(|patch| patch.switch.as_ref()) else { return Ok(()) };
    // The flags are the same for all workloads, and were checked when this worker joined.
    let flags = Vec::from_iter(Revision::of_config(config).keys().map(str::to_owned));
    let differences = switch.revision.differences(&replica.built.revision, &flags);
    let mut differences = Vec::from_iter(differences.iter().map(ToString::to_string));
    if switch.outline.validation != replica.built.spec.validation {
        differences.push("its validation data is not the run's".into());
    }
    match differences.is_empty() {
        true => Ok(()),
        false => Err(WorkloadError::usage(format_args!(
            "the run has switched to a workload that this worker builds differently: {}",
            differences.join("; ")
        ))),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use flockstep_core::config::Placement;
    use flockstep_core::workload::{EvalBatch, Hardware, Measure, Spec};
    use flockstep_core::{Context, Snapshot, Workload};

    use super::*;

    static SURVEYS: AtomicU32 = AtomicU32::new(0);

    /// A workload that can only look for hardware.
    enum Unbuilt {}

    impl Workload for Unbuilt {
        fn hardware(_: &Context) -> Result<Hardware, WorkloadError> {
            SURVEYS.fetch_add(1, Ordering::Relaxed);
            Ok(Hardware::default())
        }

        fn spec(&self) -> Spec {
            match *self {}
        }

        fn snapshot(&mut self) -> Result<Snapshot, WorkloadError> {
            match *self {}
        }

        fn load(&mut self, _: Snapshot) -> Result<(), WorkloadError> {
            match *self {}
        }

        fn evaluate(&mut self, _: &EvalBatch) -> Result<Measure, WorkloadError> {
            match *self {}
        }
    }

    #[test]
    fn a_worker_looks_for_its_device_once_however_often_it_builds() {
        let factory =
            Factory::from(|_: &Context| Err::<Unbuilt, _>(WorkloadError::failed("built")));
        let mut builder = Builder { config: Config::default(), factory };
        builder.config.device = Placement::Auto;
        for _ in 0..2 {
            let error = builder.refit(None, InForce::default(), false).err();
            assert_eq!(error, Some(WorkloadError::failed("built")));
        }
        assert_eq!(SURVEYS.load(Ordering::Relaxed), 1);
    }
}
