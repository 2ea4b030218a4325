//! The compute thread: it runs one instruction at a time, and turns a panic into an error.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Once, mpsc};
use std::time::{Duration, Instant};

use flockstep_core::config::{Device, Placement};
use flockstep_core::panic::panic_text;
use flockstep_core::patch::Patches;
use flockstep_core::{Config, Factory, Pool, Port, Prefix, WorkloadError};

use crate::executor::{Activity, Done, Executor, GroupLink, Instruction};

const THREAD_NAME: &str = "flockstep-compute";
/// Frameworks recurse through deep graphs, so the thread gets twice a main thread's usual stack.
pub const STACK_BYTES: usize = 16 << 20;
/// How long the thread of a GPU gets to finish its instruction and free its workload.
const GPU_END_WITHIN: Duration = Duration::from_secs(3);

thread_local! {
    /// Where this thread last panicked. Only the panic hook can see that.
    static PANIC_REPORT: Cell<Option<String>> = const { Cell::new(None) };
}

/// The way to the thread. Once this is dropped, the thread ends after the instruction in hand.
#[derive(Debug)]
pub(crate) struct Thread {
    pub(crate) instructions: mpsc::SyncSender<(Instruction, Patches)>,
    /// Dropped second, when the thread has no more to wait for.
    _end: Option<End>,
}

/// Waits for the thread's end. A GPU's driver hangs or crashes if the process exits during a call.
#[derive(Debug)]
struct End(mpsc::Receiver<()>);

impl Drop for End {
    fn drop(&mut self) {
        let _ = self.0.recv_timeout(GPU_END_WITHIN);
    }
}

pub(crate) fn spawn(
    config: Config,
    factory: Factory,
    pool: Pool,
    link: GroupLink,
    exported: Port<Prefix>,
    done: Port<Result<Done, WorkloadError>>,
) -> std::io::Result<Thread> {
    record_panics();
    let (instructions, inbox) = mpsc::sync_channel::<(Instruction, Patches)>(1);
    let (alive, ended) = mpsc::channel();
    let is_on_cpu = [Placement::Unset, Device::Cpu.into()].contains(&config.device);
    let end = (!is_on_cpu).then(|| End(ended));
    std::thread::Builder::new().name(THREAD_NAME.into()).stack_size(STACK_BYTES).spawn(
        move || {
            let _alive = alive;
            let mut executor = Executor::new(config, factory, pool, link);
            let current_step = metrics::gauge!("flockstep_device_step");
            let mut phases = BTreeMap::new();
            for (instruction, patches) in inbox {
                if let Activity::Compute { step, .. } | Activity::Update { step } =
                    instruction.activity()
                {
                    current_step.set(step as f64);
                }
                let (phase, started) = (instruction.activity().phase(), Instant::now());
                let run = || executor.run(instruction, &patches, &|start| exported.send(start));
                let result = panic::catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| {
                    let report = PANIC_REPORT.take();
                    Err(WorkloadError::failed(report.as_deref().unwrap_or(panic_text(&*panic))))
                });
                let new =
                    || metrics::histogram!("flockstep_device_phase_seconds", "phase" => phase);
                phases.entry(phase).or_insert_with(new).record(started.elapsed());
                done.send(result);
            }
        },
    )?;
    Ok(Thread { instructions, _end: end })
}

/// Adds to the process's panic hook, which goes on doing what it did.
fn record_panics() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let previous = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if std::thread::current().name() == Some(THREAD_NAME) {
                let trace = Backtrace::capture();
                PANIC_REPORT.set(Some(match trace.status() {
                    BacktraceStatus::Captured => format!("{info}\n{trace}"),
                    _ => info.to_string(),
                }));
            }
            previous(info);
        }));
    });
}
