//! One rank of `cargo xtask bench comm`, which describes the method and starts this program.
//!
//! `bench TRANSPORT RANK CASE...` prints its address, reads everyone's from one line of input, and
//! then prints a name and a median in seconds for each figure. A case is `NAME:BYTES:REPEATS`.
//! The transport `tls:FOLDER` is TCP with the credentials that `bench credentials FOLDER` has made.

mod limits;

use std::error::Error;
use std::time::{Duration, Instant};

use flockstep_comm::security::Credentials;
use flockstep_comm::{
    Array, CommConfig, Communicator, Endpoint, Group, Peer, Priority, ReduceOp, RunId, Transport,
    WorkerId,
};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const BULK_TASKS: usize = 4;
const URGENT_BYTES: usize = 4 << 10;
/// Long enough for the bulk to fill every queue, and well short of its end.
const HEAD_START: Duration = Duration::from_millis(10);

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    if let [command, folder] = &arguments[..]
        && command == "credentials"
    {
        return Ok(Credentials::generate(folder.as_ref(), &[], 1).map(drop)?);
    }
    let [transport, rank, cases @ ..] = &arguments[..] else {
        return Err("usage: bench TRANSPORT RANK NAME:BYTES:REPEATS...".into());
    };
    let mut config = CommConfig::new(RunId(0), WorkerId(rank.parse()?));
    (config.transport, config.security) = match transport.strip_prefix("tls:") {
        Some(folder) => (Transport::Tcp, Credentials::in_dir(folder).load()?),
        None => (transport.parse()?, Default::default()),
    };
    let endpoint = Endpoint::bind(config)?;
    println!("{}", endpoint.peer().address);

    let line = std::io::stdin().lines().next().ok_or("no addresses")??;
    let mut members = Vec::new();
    for (id, address) in (0..).zip(line.split_whitespace()) {
        members.push(Peer { id: WorkerId(id), address: address.parse()? });
    }
    if members.len() > 1 {
        bind_to_core(rank.parse()?, members.len())?;
    }
    let group = Communicator::start(endpoint)?.group(0, &members)?;

    for case in cases {
        let [name, bytes, repeats] = case.split(':').collect::<Vec<_>>()[..] else {
            return Err(format!("{case} is not NAME:BYTES:REPEATS").into());
        };
        let (bytes, repeats) = (bytes.parse()?, repeats.parse()?);
        match name {
            "reduce" | "slice" => {
                report(name, bytes, all_reduce(&group, bytes, repeats, name == "slice")?)
            }
            "overtake" => overtake(&group, bytes, repeats)?,
            "memcpy" => report(name, bytes, limits::memcpy(bytes, repeats)?),
            "socket" => report(name, bytes, limits::socket(bytes, repeats)?),
            _ => return Err(format!("there is no case {name}").into()),
        }
    }
    Ok(group.barrier().wait()?)
}

/// Gives this thread and those that it starts a core, if there is one for each of `ranks`, as
/// `mpirun` does.
fn bind_to_core(rank: usize, ranks: usize) -> std::io::Result<()> {
    let allowed = sched_getaffinity(None)?;
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    if ranks <= cores.len() {
        let mut own = CpuSet::new();
        own.set(cores[rank]);
        sched_setaffinity(None, &own)?;
    }
    Ok(())
}

/// Prints the median of `times`, less the first fifth, which warms up.
fn report(name: &str, bytes: usize, mut times: Vec<Duration>) {
    times.drain(..times.len().div_ceil(5));
    times.sort_unstable();
    println!("{name}:{bytes} {}", times[times.len() / 2].as_secs_f64());
}

fn fill(group: &Group, values: &mut Array<f32>, round: usize) -> Result<()> {
    values.get_mut().ok_or("the input is still in use")?.fill((group.rank() + round) as f32);
    Ok(())
}

fn verify(group: &Group, sum: &[f32], round: usize) -> Result<()> {
    let size = group.members().len();
    let expected = (size * (size - 1) / 2 + size * round) as f32;
    let right = sum.iter().fold(true, |right, &value| right & (value == expected));
    if right { Ok(()) } else { Err("the sum is wrong".into()) }
}

fn all_reduce(group: &Group, bytes: usize, repeats: usize, copy: bool) -> Result<Vec<Duration>> {
    let mut values = group.communicator().zeros(bytes / 4)?;
    let mut times = Vec::new();
    for round in 0..repeats {
        fill(group, &mut values, round)?;
        group.barrier().wait()?;
        let start = Instant::now();
        let sum = if copy {
            group.all_reduce(&values[..], ReduceOp::Sum).wait()?
        } else {
            group.all_reduce(&values, ReduceOp::Sum).wait()?
        };
        times.push(start.elapsed());
        group.barrier().wait()?;
        verify(group, &sum, round)?;
    }
    Ok(times)
}

/// Times the bulk alone and with an urgent task behind it, by turns.
fn overtake(group: &Group, bytes: usize, repeats: usize) -> Result<()> {
    let zeros = |bytes: usize| group.communicator().zeros(bytes / 4);
    let mut small = zeros(URGENT_BYTES)?;
    let mut bulk = (0..BULK_TASKS).map(|_| Ok(zeros(bytes)?)).collect::<Result<Vec<_>>>()?;
    let (mut urgent, mut alone, mut overtaken) = (Vec::new(), Vec::new(), Vec::new());
    for round in 0..2 * repeats {
        bulk.iter_mut().chain([&mut small]).try_for_each(|values| fill(group, values, round))?;
        group.barrier().wait()?;
        let start = Instant::now();
        let low = |values| group.all_reduce(values, ReduceOp::Sum).priority(Priority::Low).start();
        let pending: Vec<_> = bulk.iter().map(low).collect();
        std::thread::sleep(HEAD_START);

        let mut sums = Vec::new();
        if round % 2 == 1 {
            let start = Instant::now();
            sums.push(group.all_reduce(&small, ReduceOp::Sum).priority(Priority::Critical).wait()?);
            urgent.push(start.elapsed());
            if pending.iter().all(|task| task.is_finished()) {
                // That round shows nothing, so it counts as a loss.
                urgent[round / 2] = Duration::MAX;
            }
        }
        for task in pending {
            sums.push(task.wait()?);
        }
        (if round % 2 == 1 { &mut overtaken } else { &mut alone }).push(start.elapsed());
        group.barrier().wait()?;
        sums.iter().try_for_each(|sum| verify(group, sum, round))?;
    }
    report("overtake", bytes, urgent);
    report("bulk-alone", bytes, alone);
    report("bulk-overtaken", bytes, overtaken);
    Ok(())
}
