//! What a seed stands for: settings, a cluster, and faults.

use std::time::Duration;

use fastrand::Rng;
use flockstep_core::config::{
    Best, Compression, Exchange, Interval, Length, MergePolicy, Mode, NonFinite, Reconcile, Shard,
};
use flockstep_core::patch::Patches;
use flockstep_core::workload::Dataset;
use flockstep_core::{Batching, Config};

use crate::{share, workload};

#[derive(Debug, Clone)]
pub(crate) struct Scenario {
    pub(crate) seed: u64,
    pub(crate) config: Config,
    pub(crate) kind: Kind,
    /// The training samples.
    pub(crate) samples: u64,
    /// The usual times of a micro-batch, of a message, and of a state transfer or a save.
    pub(crate) pace: Duration,
    pub(crate) latency: Duration,
    pub(crate) bulk: Duration,
    /// How many times slower than the others worker 1 is from the start.
    pub(crate) straggler: u32,
    /// Whether a worker that has been wrong in an audit dies in the next check.
    pub(crate) liars_crash: bool,
    /// Whether every other worker is a device of another kind, whose sums leave it in parts.
    pub(crate) mixed: bool,
    /// Whether the model keeps its sums where they are, unless a peer needs them.
    pub(crate) resident: bool,
    /// The memory of each device, if it is too small for the whole optimizer.
    pub(crate) room: Option<u64>,
    /// What one of the run's micro-batches does, wherever it goes.
    pub(crate) curse: Option<Curse>,
    /// The share of control messages that arrive a second time, later.
    pub(crate) duplicates: f64,
    /// Each fault, with the time since the one before.
    pub(crate) faults: Vec<(Duration, Fault)>,
    /// The patches that are recorded before the run starts.
    pub(crate) patches: Patches,
}

/// Some guarantees have conditions, so some scenarios keep to them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Anything can happen to anyone.
    Anything,
    /// Worker 0 is left alone, so no step may be lost and no checkpoint read.
    Survivor,
    /// Replicas are corrupted, a minority at a time, and must be healed.
    Corruption,
    /// One device computes wrong gradients, which must be found and undone.
    Liar,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Curse {
    Error,
    NotFinite,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Fault {
    KillWorker,
    KillAllWorkers,
    KillScheduler,
    FreezeWorker(Duration),
    FreezeScheduler(Duration),
    /// The scheduler is frozen and replaced, and later wakes beside its successor.
    DeposeScheduler(Duration),
    BreakSession,
    /// A worker is cut off from everyone.
    Isolate(Duration),
    /// Two workers cannot reach each other, though both reach the scheduler.
    CutLink(Duration),
    Join,
    Leave,
    /// A worker's compute is this many times slower from now on.
    Slow(u32),
    /// A worker's next instruction takes this much longer, which may be past the compute timeout.
    Stall(Duration),
    /// The next save fails.
    FillDisk,
    /// The run is asked to stop, and is started again.
    StopAndResume,
    Corrupt,
    /// A worker's next gradient is NaN.
    Poison,
    /// A worker's next subtree must be repeated, after some of it may have left.
    Spoil,
    /// A worker's next micro-batch runs out of memory.
    Exhaust,
    /// The next group copies wrongly.
    Miswire,
    /// The next collective of a group never ends, though all its members live.
    Jam,
    /// A user asks for a checkpoint.
    Save,
    /// A user takes the run back by up to so many steps.
    Rewind(u64),
    /// A worker's gradients are wrong from now on.
    Lie,
    /// A user patches this key.
    Patch(&'static str, &'static str),
}

/// One patch of each kind.
const PATCHES: [Fault; 6] = [
    Fault::Patch("lr", "0.05"),
    Fault::Patch("clip-norm", "0.5"),
    Fault::Patch("checkpoint-every", "3"),
    Fault::Patch("noise", "0.25"),
    Fault::Patch("decay", "0.5"),
    Fault::Patch("workload", "other"),
];

fn millis(random: &mut Rng, most: u64) -> Duration {
    // Spread over orders of magnitude, as races hide at every scale.
    Duration::from_secs_f64((most as f64).powf(random.f64()) / 1e3)
}

impl Scenario {
    /// An even seed trains in `sync`, and the next has the same cluster in another mode.
    pub(crate) fn from_seed(seed: u64) -> Self {
        let mut scenario = Self::in_sync(seed / 2);
        if seed % 2 == 1 {
            let random = &mut Rng::with_seed(flockstep_core::derive_seed(seed, "mode", &[]));
            scenario.pick_mode(random);
            scenario.adapt_faults(random);
        } else if seed % 6 == 2 {
            scenario.share_out(&mut Rng::with_seed(flockstep_core::derive_seed(
                seed,
                "shard",
                &[],
            )));
        }
        if !scenario.has_windows() {
            scenario.add_audits(&mut Rng::with_seed(flockstep_core::derive_seed(
                seed,
                "audit",
                &[],
            )));
        }
        scenario.config.validate().expect("a seed's settings are valid");
        scenario
    }

    fn in_sync(seed: u64) -> Self {
        let random = &mut Rng::with_seed(flockstep_core::derive_seed(seed, "scenario", &[]));
        let kind =
            [Kind::Anything, Kind::Anything, Kind::Survivor, Kind::Survivor, Kind::Corruption]
                [random.usize(..5)];
        let mut config = base_config();
        config.seed = seed;
        config.workers = random.u32(if kind == Kind::Corruption { 5 } else { 1 }..=6);
        config.min_workers = if random.u8(..4) == 0 { random.u32(1..=config.workers) } else { 1 };
        config.micro_batches = random.u32(1..=9);
        config.micro_batch_size = random.u32(1..=3);
        config.checkpoint_every = Interval::Steps(random.u64(1..30));
        config.eval_every = random.bool().then(|| Interval::Steps(random.u64(1..30)));
        config.check_every = random.bool().then(|| Interval::Steps(random.u64(1..30)));
        let step_size = u64::from(config.micro_batches * config.micro_batch_size);
        let samples = random.u64(1..=workload::MOST_SAMPLES);
        // Some runs are long and quick, so that a joiner falls too far behind.
        let long = random.u8(..8) == 0;
        let steps = if long { 200 } else { 40 };
        config.length = Length::Epochs((steps / samples.div_ceil(step_size)).max(1));

        let pace = millis(random, if long { 4 } else { 200 });
        let (latency, bulk) = (millis(random, 20) / 4, millis(random, 1000));
        let step = pace * config.micro_batches.div_ceil(config.workers) + 4 * latency;
        let count = random.u32(1..=16);
        let fault = |random: &mut Rng| {
            // Faults come in bursts, so that one strikes during the recovery from another.
            let gap = if random.bool() { step * steps as u32 * 2 / count } else { step + bulk };
            (gap.mul_f64(random.f64().powi(2)), Fault::random(random, kind))
        };
        let mut faults: Vec<_> = (0..count).map(|_| fault(random)).collect();
        if kind != Kind::Corruption && random.u8(..3) == 0 {
            // Only the holder of the run directory records patches, and it has no rival.
            faults.retain(|fault| !matches!(fault.1, Fault::DeposeScheduler(_)));
            for _ in 0..random.u8(1..=3) {
                let patch = (fault(random).0, PATCHES[random.usize(..PATCHES.len())]);
                faults.insert(random.usize(..=faults.len() / 2), patch);
            }
        }
        config.keep_best = (random.u8(..4) == 0).then(|| Best::Min("loss".into()));
        let is_patched = faults.iter().any(|fault| matches!(fault.1, Fault::Patch(..)));
        if config.keep_best.is_some() && config.eval_every.is_some() && !is_patched && random.bool()
        {
            // The loss falls, so its greatest value is an early one.
            (config.keep_best, config.patience) =
                (Some(Best::Max("loss".into())), Some(random.u32(1..=4)));
        }
        if random.u8(..3) == 0 {
            config.accumulate = random.u32(1..=config.micro_batches);
        }
        let resident = random.bool();
        for _ in 0..if resident { random.u8(..6) } else { 0 } {
            let exhausts = kind != Kind::Corruption && random.u8(..3) == 0;
            let strike = (fault(random).0, if exhausts { Fault::Exhaust } else { Fault::Spoil });
            faults.insert(random.usize(..=faults.len()), strike);
        }
        if resident && random.u8(..3) > 0 {
            config.exchange = Exchange::Gloo;
            for strike in [Fault::Miswire, Fault::Jam] {
                if random.u8(..4) == 0 {
                    faults.insert(random.usize(..=faults.len()), (fault(random).0, strike));
                }
            }
        }
        Self {
            seed,
            resident,
            config,
            kind,
            samples,
            pace,
            latency,
            bulk,
            straggler: 1,
            liars_crash: false,
            mixed: seed % 4 == 3 && kind != Kind::Corruption,
            room: None,
            curse: None,
            duplicates: random.f64().powi(2) / 4.0,
            faults,
            patches: Patches::default(),
        }
    }

    fn share_out(&mut self, random: &mut Rng) {
        (self.config.shard, self.mixed) = (Shard::Optimizer, false);
        if self.kind == Kind::Anything {
            self.config.shard_copies = random.u32(1..=3);
            let is_scarce = self.config.workers >= 2 * self.config.shard_copies && random.bool();
            self.room = is_scarce.then_some(2 * share::BYTES);
        }
        // One holder is killed at a time, and nothing else may cost a copy.
        for (_, fault) in self.faults.iter_mut().filter(|_| self.kind == Kind::Survivor) {
            use Fault::{FillDisk, Join, Patch, Save, Slow, Spoil};
            if !matches!(fault, Join | Save | Slow(_) | FillDisk | Spoil | Patch(..)) {
                *fault = Fault::KillWorker;
            }
        }
    }

    fn add_audits(&mut self, random: &mut Rng) {
        self.config.audit_every = random.bool().then(|| Interval::Steps(random.u64(1..15)));
        let gap = |random: &mut Rng| self.pace.mul_f64(20.0 * random.f64());
        // As with patches, only a scheduler that has no rival records these.
        let has_rival = self.faults.iter().any(|it| matches!(it.1, Fault::DeposeScheduler(_)));
        if self.kind == Kind::Corruption && random.bool() {
            (self.kind, self.config.min_workers, self.config.patience) = (Kind::Liar, 1, None);
            let others =
                [Fault::Join, Fault::KillScheduler, Fault::Save, Fault::Slow(3), Fault::FillDisk];
            self.faults.iter_mut().for_each(|it| it.1 = others[random.usize(..others.len())]);
            self.faults.insert(0, (gap(random), Fault::Lie));
        } else if self.kind == Kind::Anything && !has_rival && !self.is_patched() && random.bool() {
            let rewind = (gap(random), Fault::Rewind(random.u64(..20)));
            self.faults.insert(random.usize(..=self.faults.len()), rewind);
        }
    }

    fn pick_mode(&mut self, random: &mut Rng) {
        let micro_batches = self.micro_batches() as u32;
        (self.config.accumulate, self.config.patience) = (1, None);
        let Config { mode, windows, compression, workers, .. } = &mut self.config;
        *mode = [Mode::Local, Mode::Diloco, Mode::Async, Mode::Gossip][random.usize(..4)];
        windows.steps = micro_batches.div_ceil(random.u32(20..120)).min(8);
        if *mode != Mode::Async {
            windows.round_timeout = (random.u8(..3) == 0).then(|| millis(random, 20_000));
        }
        if *mode == Mode::Gossip {
            windows.fanout = random.u32(1..=3);
            return;
        }
        windows.overlap = random.bool();
        windows.reconcile = Reconcile(if random.bool() { 1.0 } else { 0.5 });
        let mut policies =
            vec![MergePolicy::Mean, MergePolicy::Clipped(Some(2.0)), MergePolicy::Ema(0.5)];
        if *mode == Mode::Async {
            windows.staleness = random.bool().then(|| random.u64(..4).pow(3));
        } else {
            windows.quorum = random.bool().then(|| random.u32(1..=*workers + 1));
            policies.extend([
                MergePolicy::Clipped(None),
                MergePolicy::Trimmed(0.2),
                MergePolicy::QualityEma(0.5),
            ]);
        }
        // Half of these keep to arithmetic under which the model's own counts can be checked.
        let counted = random.bool();
        if counted {
            windows.merge = MergePolicy::Custom;
        } else {
            windows.merge = policies[random.usize(..policies.len())];
            windows.root_ema = if random.bool() { 1.0 } else { 0.5 };
            *compression = if random.bool() { Compression::None } else { Compression::Bf16 };
        }
        if *mode == Mode::Diloco {
            (windows.outer_lr, windows.outer_momentum) =
                if counted { (1.0, 0.0) } else { (0.7, 0.5) };
        }
    }

    fn adapt_faults(&mut self, random: &mut Rng) {
        if random.bool() {
            // No micro-batch is so slow that it looks like a fault.
            let most = Duration::from_millis(500).div_duration_f64(self.pace) as u32;
            self.straggler = random.u32(2..20).min(most);
        }
        if random.u8(..8) == 0 {
            self.config.checkpoint_every = Interval::Time(millis(random, 5000));
        }
        if random.u8(..10) == 0 {
            self.curse = Some(if random.u8(..3) == 0 { Curse::Error } else { Curse::NotFinite });
            self.config.max_restarts = 3;
            if random.bool() {
                self.config.on_non_finite = NonFinite::Skip;
            }
            (self.kind, self.faults) = (Kind::Anything, Vec::new());
        } else if self.config.mode == Mode::Gossip && random.u8(..4) == 0 {
            (self.kind, self.faults) = (Kind::Survivor, Vec::new());
            self.config.windows.round_timeout = None;
        } else if random.bool() {
            let poison = (self.pace.mul_f64(20.0 * random.f64()), Fault::Poison);
            self.faults.insert(random.usize(..=self.faults.len()), poison);
        }
    }

    pub(crate) fn has_windows(&self) -> bool {
        self.config.mode != Mode::Sync
    }

    /// Whether the run must fail, for its curse.
    pub(crate) fn is_doomed(&self) -> bool {
        let skips = self.config.on_non_finite == NonFinite::Skip;
        self.curse.is_some_and(|curse| curse == Curse::Error || !skips)
    }

    /// The micro-batches in the whole run.
    pub(crate) fn micro_batches(&self) -> u64 {
        Batching::new(&self.config, &Dataset::new(self.samples, "sim"))
            .total_micro_batches(self.config.length)
    }

    /// A healthy cluster with two micro-batches for each of its `workers`.
    pub(crate) fn large(workers: u32) -> Self {
        let mut config = base_config();
        (config.workers, config.min_workers, config.micro_batches, config.micro_batch_size) =
            (workers, workers, 2 * workers, 1);
        config.length = Length::Steps(30);
        let (pace, latency) = (Duration::from_millis(10), Duration::from_micros(100));
        Self {
            seed: 0,
            config,
            kind: Kind::Anything,
            samples: 1 << 40,
            pace,
            latency,
            bulk: pace,
            straggler: 1,
            liars_crash: false,
            mixed: false,
            resident: false,
            room: None,
            curse: None,
            duplicates: 0.0,
            faults: Vec::new(),
            patches: Patches::default(),
        }
    }

    pub(crate) fn is_patched(&self) -> bool {
        self.faults.iter().any(|fault| matches!(fault.1, Fault::Patch(..)))
    }

    /// A patch changes which steps are evaluated.
    pub(crate) fn may_lose_its_best(&self) -> bool {
        self.is_patched()
    }

    /// The same training on one worker with no faults, checked and evaluated at every step.
    pub(crate) fn undisturbed(&self, patches: Patches) -> Self {
        let mut config = self.config.clone();
        (config.workers, config.min_workers, config.keep_best, config.patience) =
            (1, 1, None, None);
        (config.eval_every, config.shard) = (Some(Interval::Steps(1)), Shard::None);
        let (kind, mixed, room) = (Kind::Anything, false, None);
        Self { config, kind, mixed, room, duplicates: 0.0, faults: Vec::new(), patches, ..*self }
    }
}

fn base_config() -> Config {
    let mut config = Config::default();
    config.heartbeat_timeout = Duration::from_secs(2);
    config.compute_timeout = Duration::from_secs(10);
    config.checkpoint_timeout = Duration::from_secs(5);
    // The faults are the simulator's doing, and no reason for the run to give up.
    config.max_restarts = 100;
    config.join_timeout = Duration::from_hours(1);
    config
}

impl Fault {
    fn random(random: &mut Rng, kind: Kind) -> Self {
        let time = millis(random, 100) * 80;
        let stall = Duration::from_millis(random.u64(..15_000));
        let mild = [Self::Join, Self::Save, Self::Slow(random.u32(2..20))];
        let local = [
            Self::KillWorker,
            Self::KillWorker,
            Self::KillScheduler,
            Self::FreezeWorker(time),
            Self::FreezeScheduler(time),
            Self::BreakSession,
            Self::Isolate(time),
            Self::CutLink(time),
            Self::Leave,
            Self::Stall(stall),
            Self::FillDisk,
        ];
        let total = [Self::KillAllWorkers, Self::DeposeScheduler(time), Self::StopAndResume];
        let choices = match kind {
            Kind::Anything => [&mild[..], &local, &total].concat(),
            Kind::Survivor => [&mild[..], &local].concat(),
            Kind::Corruption | Kind::Liar => vec![Self::Join, Self::Corrupt, Self::Corrupt],
        };
        choices[random.usize(..choices.len())]
    }
}
