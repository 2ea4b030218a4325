//! Shows that the simulator can fail. Each bug below is planted, alone, in a copy of the real state
//! machines, and the simulator must find a seed that exposes it.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::shell;

/// The seeds that the simulator gets for each bug. It stops at the first that fails.
const SEEDS: &str = "2000";

struct Mutant {
    name: &'static str,
    /// The file, below `crates/flockstep-`.
    file: &'static str,
    correct: &'static str,
    wrong: &'static str,
}

const MUTANTS: [Mutant; 22] = [
    Mutant {
        name: "a wrong device is evicted, and its work stays",
        file: "scheduler/src/training/audits/outcome.rs",
        correct: "let next = (to < step).then(",
        wrong: "let next = false.then(",
    },
    Mutant {
        name: "an audit believes the minority",
        file: "scheduler/src/training/audits/verdict.rs",
        correct: "if vote.digest == truth {",
        wrong: "if vote.digest != truth {",
    },
    Mutant {
        name: "a run goes on though nobody holds one tensor's state",
        file: "scheduler/src/training/shares/mod.rs",
        correct: "!has.contains(&false)",
        wrong: "has.contains(&true)",
    },
    Mutant {
        name: "a worker that lacks a step's new weights counts as one that has them",
        file: "core/src/id.rs",
        correct: "(self.chain, self.is_open) == (other.chain, other.is_open)",
        wrong: "self.chain == other.chain",
    },
    Mutant {
        name: "the device has no fence on commands",
        file: "device/src/machine/mod.rs",
        correct: "if round <= self.round &&",
        wrong: "if false &&",
    },
    Mutant {
        name: "a joiner does not replay the commits that it missed",
        file: "device/src/machine/heal.rs",
        correct: "fetch.backlog.push(instruction);",
        wrong: "drop(instruction);",
    },
    Mutant {
        name: "a micro-batch of an earlier step is kept",
        file: "device/src/machine/mod.rs",
        correct: "self.strategy.forget_gradients();",
        wrong: "",
    },
    Mutant {
        name: "a subtree that has left wrong is not taken back",
        file: "device/src/strategy/sync/step.rs",
        correct: "attempt.streaming = true;",
        wrong: "",
    },
    Mutant {
        name: "a group is trusted without its trial",
        file: "scheduler/src/training/strategy/sync/group.rs",
        correct: "self.stage = Stage::Formed { trial: false };",
        wrong: "self.stage = Stage::Ready;",
    },
    Mutant {
        name: "a subtree that a group has written over is used again",
        file: "device/src/strategy/sync/step.rs",
        correct: "self.overwritten = Some(places.sum.clone());",
        wrong: "",
    },
    Mutant {
        name: "a group's sum is reported before the worker's own subtrees are known to be right",
        file: "device/src/strategy/sync/step.rs",
        correct: "self.reduced.is_some() && self.missing.is_empty()",
        wrong: "self.reduced.is_some()",
    },
    Mutant {
        name: "the scheduler has no fence on reports",
        file: "scheduler/src/training/phase.rs",
        correct: "(attempt.round() == order.round)",
        wrong: "(true)",
    },
    Mutant {
        name: "a replica that differs is trusted",
        file: "scheduler/src/training/checks.rs",
        correct: "if digest == verdict.digest",
        wrong: "if true",
    },
    Mutant {
        name: "another kind of device keeps its own state",
        file: "scheduler/src/training/checks.rs",
        correct: "_ => Finding::OtherKind",
        wrong: "_ => Finding::Agrees",
    },
    Mutant {
        name: "a worker may fall behind without bound",
        file: "scheduler/src/training/transfers.rs",
        correct: "it.lag(history.step()) >= limit",
        wrong: "false",
    },
    Mutant {
        name: "a silent worker is never evicted",
        file: "scheduler/src/cluster/mod.rs",
        correct: "self.now - member.heard > timeout",
        wrong: "false",
    },
    Mutant {
        name: "a new scheduler does not wait for survivors",
        file: "scheduler/src/training/rendezvous.rs",
        correct: "self.deadline.is_some()",
        wrong: "false",
    },
    Mutant {
        name: "a checkpoint is made of states that differ",
        file: "scheduler/src/training/saves/save.rs",
        correct: "receipt.digest == receipts[0].digest",
        wrong: "true",
    },
    Mutant {
        name: "a patch holds for a step that has begun",
        file: "scheduler/src/training/history.rs",
        correct: ".max(self.inherited) + 1",
        wrong: ".max(self.inherited)",
    },
    Mutant {
        name: "a window is leased twice",
        file: "scheduler/src/training/strategy/windows/leases.rs",
        correct: "taken.extend(granted.window);",
        wrong: "taken.extend(granted.window.filter(|_| granted.report.is_none()));",
    },
    Mutant {
        name: "an update that has waited too long is merged",
        file: "scheduler/src/training/strategy/windows/leases.rs",
        correct: "limit.check(head - base.unwrap_or(lease.step))",
        wrong: "limit.check(0)",
    },
    Mutant {
        name: "a barrier does not wait for the exchanges under way",
        file: "scheduler/src/training/strategy/windows/gossip.rs",
        correct: "leases.is_empty() && self.mixes.is_empty()",
        wrong: "leases.is_empty()",
    },
];

pub(crate) fn run() -> Result<()> {
    let copy = shell::target_dir().join("mutants");
    mirror(&shell::root(), &copy.join("source"))?;
    for mutant in &MUTANTS {
        let file = copy.join(format!("source/crates/flockstep-{}", mutant.file));
        let original = fs::read_to_string(&file)?;
        let places = original.matches(mutant.correct).count();
        ensure!(
            places == 1,
            "`{}` is in {} {places} times: update the mutant",
            mutant.correct,
            mutant.file
        );
        fs::write(&file, original.replace(mutant.correct, mutant.wrong))?;
        let finding = simulate(&copy);
        fs::write(&file, original)?;
        let finding =
            finding?.with_context(|| format!("the simulator misses that {}", mutant.name))?;
        println!("caught: {} ({finding})", mutant.name);
    }
    Ok(())
}

/// Builds and runs the copy's simulator, and returns the violation that it finds.
fn simulate(copy: &Path) -> Result<Option<String>> {
    let mut build = shell::cargo();
    build.args(["build", "--quiet", "-p", "flockstep-sim"]).current_dir(copy.join("source"));
    shell::run(
        build.env("CARGO_TARGET_DIR", copy.join("target")).env("RUSTFLAGS", "--cap-lints allow"),
    )?;
    let mut sim = Command::new(copy.join("target/debug/flockstep-sim"));
    let output = sim.args(["--seeds", SEEDS]).stdout(Stdio::null()).output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    Ok(errors.lines().find(|line| line.starts_with("seed ")).map(str::to_owned))
}

/// Makes `copy` hold the files of the workspace at `root`.
fn mirror(root: &Path, copy: &Path) -> Result<()> {
    if copy.exists() {
        fs::remove_dir_all(copy)?;
    }
    fs::create_dir_all(copy)?;
    let members = ["Cargo.toml", "Cargo.lock", "crates", "examples", "integration-tests", "xtask"];
    shell::run(Command::new("cp").arg("-R").args(members).arg(copy).current_dir(root))
}
