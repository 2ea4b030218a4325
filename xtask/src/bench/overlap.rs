//! The exchange through the host: how much of it the backward pass hides, and the bytes it sends.

use anyhow::Result;
use serde::Deserialize;

use super::{Bar, Options, Row};
use crate::{peers, shell};

pub(super) const METHOD: &str = "PyTorch on the CPU. For the hidden share, two workers on TCP each \
    compute one micro-batch of 32 equal layers (8.4 M parameters), under a `--bandwidth-limit` at \
    which the transfer takes half of their backward pass. All the time from the later worker's last \
    gradient to its optimizer counts as not hidden. The limit lets an idle link save up 20 ms. \
    For the bytes, compute is simulated by waiting, \
    and the interface's own counters are read 10 steps apart, so headers and control messages \
    count. A ring of W workers sends 2(W - 1) gradients in all, and 4(W - 1)/W between two hosts. \
    The hosts are network namespaces, which need root.";

const ROUNDS: usize = 3;

/// In seconds.
#[derive(Deserialize)]
struct Timed {
    transfer: f64,
    exposed: f64,
    step: f64,
    free_step: f64,
}

#[derive(Deserialize)]
struct Traffic {
    /// The bytes of a step, in gradients.
    gradients: f64,
    lease: f64,
}

pub(super) fn run(options: &Options) -> Result<Vec<Row>> {
    let flockstep = shell::build_release(&["flockstep"])?.join("flockstep");
    let (binary, mut rows) = (flockstep.as_os_str(), Vec::new());
    let name = "a slow link: time hidden behind the backward pass, beside the transfer's";
    if options.wants(name) {
        let rounds = (0..ROUNDS).map(|_| peers::measure("overlap.py", binary, "hidden"));
        let rounds: Vec<Timed> = rounds.collect::<Result<_>>()?;
        let ms = |of: fn(&Timed) -> [f64; 2]| {
            Vec::from_iter(rounds.iter().map(|round| of(round).map(|it| 1e3 * it).into()))
        };
        let hidden = ms(|it| [it.transfer - it.exposed, it.transfer]);
        rows.push(Row::of_middle_round(name, hidden, "ms", Bar::AtLeast(0.7)));
        let steps = ms(|it| [it.step, it.free_step]);
        rows.push(Row::of_middle_round(
            "a slow link: a step, beside no limit",
            steps,
            "ms",
            Bar::None,
        ));
    }
    let name = "7 workers, 64 micro-batches";
    if options.wants(name) {
        let Traffic { gradients, lease } = peers::measure("overlap.py", binary, "workers")?;
        let (sent, largest) = ("bytes sent, beside a ring", "largest lease, beside the 10 allowed");
        rows.push(Row::new(
            format!("{name}: {sent}"),
            gradients,
            12.0,
            "gradients",
            Bar::AtMost(1.5),
        ));
        rows.push(Row::new(format!("{name}: {largest}"), lease, 10.0, "batches", Bar::AtMost(1.0)));
    }
    let name = "2 hosts of 4 workers: bytes between the hosts, beside a ring";
    if options.wants(name) {
        match peers::measure("overlap.py", binary, "hosts")? {
            Some(Traffic { gradients, .. }) => {
                rows.push(Row::new(name, gradients, 3.5, "gradients", Bar::AtMost(1.2)));
            }
            None => eprintln!("SKIPPED: {name}: it needs `ip`, and the right to make namespaces"),
        }
    }
    Ok(rows)
}
