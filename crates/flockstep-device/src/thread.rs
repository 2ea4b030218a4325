//! The compute thread: it runs one instruction at a time, and turns a panic into an error.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Once, mpsc};
use std::time::Instant;

use flockstep_core::panic::panic_text;
use flockstep_core::patch::Patches;
use flockstep_core::{Config, Factory, Pool, Port, Prefix, WorkloadError};

use crate::executor::{Activity, Done, Executor, GroupLink, Instruction};

const THREAD_NAME: &str = "flockstep-compute";
/// Frameworks recurse through deep graphs, so the thread gets twice a main thread's usual stack.
pub const STACK_BYTES: usize = 16 << 20;

thread_local! {
    /// Where this thread last panicked. Only the panic hook can see that.
    static PANIC_REPORT: Cell<Option<String>> = const { Cell::new(None) };
}

/// Starts the thread. It ends after the instruction in hand once the sender is dropped.
pub(crate) fn spawn(
    config: Config,
    factory: Factory,
    pool: Pool,
    link: GroupLink,
    exported: Port<Prefix>,
    done: Port<Result<Done, WorkloadError>>,
) -> std::io::Result<mpsc::SyncSender<(Instruction, Patches)>> {
    record_panics();
    let (instructions, inbox) = mpsc::sync_channel::<(Instruction, Patches)>(1);
    std::thread::Builder::new().name(THREAD_NAME.into()).stack_size(STACK_BYTES).spawn(
        move || {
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
    Ok(instructions)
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
