//! All-reduce of `f32` beside Gloo and Open MPI.
//!
//! Each rank is a process. For every repeat it writes new values, passes a barrier, times one
//! all-reduce, passes another barrier and checks every element. A launch's figure is the median of
//! its slowest rank, less a fifth of the repeats to warm up. The libraries take turns for
//! [`LAUNCHES`] launches, and a row shows the turn whose ratio is the median. Turns are compared
//! one by one because a virtual machine's cores can move apart, and stay so for seconds.
//!
//! With a core for each rank, ours and Open MPI's are bound to one. Gloo's have several threads
//! and are left free, as `torchrun` leaves them. Our inputs are arrays from the pool, except
//! in the rows "from a slice", which pay for a copy.
//!
//! On loopback our TCP sockets use Reno and a fixed window. So each peer runs twice over TCP, with
//! its own socket options and with ours, and the faster counts.
//!
//! The rows "tls" set ours with the secret and TLS beside ours over plain TCP.

mod programs;

use std::collections::BTreeMap;

use anyhow::Result;
use programs::{Library, Programs, Sockets};

use super::{Bar, Better, Options, Row};

pub(super) const METHOD: &str = "An `f32` sum, with a process for each rank and every element \
    checked. The round shown has the median ratio. Each peer runs with its own socket options \
    and with ours, and Open MPI in place and out of place; the fastest counts. Gloo has only \
    TCP. Our inputs are pooled arrays, unless they are from a slice. In overtaking, a Critical \
    all-reduce is queued behind the Low ones.";

const LAUNCHES: usize = 5;
const TRANSPORTS: [&str; 2] = ["shm", "tcp"];
const SOCKETS: [Sockets; 2] = [Sockets::Own, Sockets::AsOurs];
/// A name, the bytes and the repeats.
const SIZES: [(&str, usize, usize); 3] =
    [("4 KiB", 4 << 10, 500), ("1 MiB", 1 << 20, 150), ("64 MiB", BULK, 6)];
const BULK: usize = 64 << 20;

/// A figure that one library's program prints when it is given one case.
#[derive(Clone)]
struct Figure {
    library: Library,
    ranks: usize,
    case: String,
    name: String,
}

/// A row to be: our figure against the least of some others.
struct Comparison {
    name: String,
    ours: Figure,
    peers: Vec<Figure>,
    bar: Bar,
}

pub(super) fn run(options: &Options) -> Result<Vec<Row>> {
    let mut comparisons =
        [all_reduces(2), overtaking(), all_reduces(4)].into_iter().flatten().collect::<Vec<_>>();
    comparisons.retain(|comparison| options.wants(&comparison.name));

    let mut launches = BTreeMap::<_, Vec<&str>>::new();
    for figure in comparisons.iter().flat_map(|it| it.peers.iter().chain([&it.ours])) {
        // Launches of one case follow each other. Gloo is slow to start, so it does all in one.
        let alone = (!figure.library.is_gloo()).then_some(&figure.case);
        let cases = launches
            .entry((figure.ranks, alone, figure.library.transport(), figure.library))
            .or_default();
        if !cases.contains(&figure.case.as_str()) {
            cases.push(&figure.case);
        }
    }
    let programs = Programs::set_up(launches.keys().map(|&(.., library)| library))?;
    let mut samples = BTreeMap::<_, Vec<f64>>::new();
    for launch in 1..=LAUNCHES {
        eprintln!("comm: launch {launch} of {LAUNCHES}");
        for (&(ranks, .., library), cases) in &launches {
            for (name, seconds) in programs.run(library, ranks, cases)? {
                samples.entry((ranks, library, name)).or_default().push(seconds * 1e3);
            }
        }
    }

    let millis = |figure: &Figure, launch: usize| {
        let key = (figure.ranks, figure.library, figure.name.clone());
        samples.get(&key).and_then(|times| times.get(launch).copied()).unwrap_or(f64::NAN)
    };
    let row = |Comparison { name, ours, peers, bar }: &Comparison| {
        let best = |launch| peers.iter().map(|peer| millis(peer, launch)).fold(f64::NAN, f64::min);
        let turns = (0..LAUNCHES).map(|launch| (millis(ours, launch), best(launch))).collect();
        let row = Row::of_middle_round(name, turns, "ms", *bar);
        let rival = peers.iter().any(|peer| !matches!(peer.library, Library::Ours(_)));
        if rival { row.against_rival(Better::Lower) } else { row }
    };
    Ok(comparisons.iter().map(row).collect())
}

fn all_reduces(ranks: usize) -> Vec<Comparison> {
    let mut comparisons = Vec::new();
    for (size, bytes, repeats) in SIZES {
        let figure = |library, case: &str, name: &str| Figure {
            library,
            ranks,
            case: format!("{case}:{bytes}:{}", repeats * 2 / ranks),
            name: format!("{name}:{bytes}"),
        };
        for transport in TRANSPORTS {
            let ours = Library::Ours(transport);
            // Beating the better of two peers by some factor is beating each by that factor.
            let (gloo_bar, mpi_bar) = match (ranks, size, transport) {
                (2, "4 KiB", "shm") => (Bar::AtMost(1.0 / 10.0), Bar::None),
                (2, "4 KiB", _) => (Bar::AtMost(1.0 / 4.0), Bar::None),
                (2, "1 MiB", "shm") => (Bar::None, Bar::AtMost(1.25)),
                (2, "1 MiB", _) => (Bar::AtMost(1.0), Bar::AtMost(1.0)),
                (2, _, "shm") => (Bar::AtMost(1.0 / 1.5), Bar::AtMost(1.0 / 1.5)),
                (2, ..) => (Bar::AtMost(1.0 / 1.1), Bar::AtMost(1.0 / 1.1)),
                _ => (Bar::None, Bar::None),
            };
            let mut compare = |peer: &str, peers, bar| {
                let name = format!("{ranks} ranks, {size}, {transport}: {peer}");
                comparisons.push(Comparison {
                    name,
                    ours: figure(ours, "reduce", "reduce"),
                    peers,
                    bar,
                });
            };
            let sockets = if transport == "tcp" { &SOCKETS[..] } else { &SOCKETS[..1] };
            let mpi = sockets.iter().flat_map(|&sockets| {
                let library = Library::OpenMpi(transport, sockets);
                ["reduce", "reduce-in-place"].map(|name| figure(library, "reduce", name))
            });
            let mpi: Vec<_> = mpi.collect();
            let gloo = SOCKETS.map(|sockets| figure(Library::Gloo(sockets), "reduce", "reduce"));
            compare("Gloo", gloo.into(), gloo_bar);
            compare("Open MPI", mpi.clone(), mpi_bar);
            if ranks == 2 {
                let (limit, case) = if transport == "shm" {
                    ("memcpy", "memcpy")
                } else {
                    ("raw socket", "socket")
                };
                compare(limit, vec![Figure { ranks: 1, ..figure(ours, case, case) }], Bar::None);
            }
            if (ranks, transport) == (2, "shm") {
                comparisons.push(Comparison {
                    name: format!("2 ranks, {size}, shm, from a slice: Open MPI"),
                    ours: figure(ours, "slice", "slice"),
                    peers: mpi,
                    bar: Bar::None,
                });
            }
        }
        comparisons.push(Comparison {
            name: format!("{ranks} ranks, {size}, tls: without TLS"),
            ours: figure(Library::Ours("tls"), "reduce", "reduce"),
            peers: vec![figure(Library::Ours("tcp"), "reduce", "reduce")],
            bar: Bar::None,
        });
    }
    comparisons
}

/// A Critical all-reduce of 4 KiB behind four Low ones of 64 MiB, and what it costs them.
fn overtaking() -> Vec<Comparison> {
    let figure = |library: Library, name: &str| Figure {
        library,
        ranks: 2,
        case: format!("overtake:{BULK}:{}", if library.is_gloo() { 3 } else { 8 }),
        name: format!("{name}:{BULK}"),
    };
    let both = |transport| {
        let ours = |name| figure(Library::Ours(transport), name);
        let urgent = Comparison {
            name: format!("overtaking, {transport}, 4 KiB Critical: Gloo"),
            ours: ours("overtake"),
            peers: SOCKETS.map(|sockets| figure(Library::Gloo(sockets), "overtake")).into(),
            bar: Bar::AtMost(1.0 / 50.0),
        };
        let bulk = Comparison {
            name: format!("overtaking, {transport}, 4 x 64 MiB Low: undisturbed"),
            ours: ours("bulk-overtaken"),
            peers: vec![ours("bulk-alone")],
            bar: Bar::AtMost(1.05),
        };
        [urgent, bulk]
    };
    TRANSPORTS.into_iter().flat_map(both).collect()
}
