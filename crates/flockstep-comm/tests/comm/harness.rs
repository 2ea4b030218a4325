//! Clusters of endpoints in one process.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use flockstep_comm::security::Credentials;
use flockstep_comm::{
    CommConfig, CommError, CommStats, Communicator, Group, Peer, Priority, RunId, Security,
    Transport, WorkerId,
};
use flockstep_core::message::comm::{CommMsg, Operation, Tag, Task};
use flockstep_core::{Buffer, Port};

pub(crate) const RUN: RunId = RunId(0xf10c);
pub(crate) const TRANSPORTS: [Transport; 2] = [Transport::SharedMemory, Transport::Tcp];
/// Reached only if something hangs.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) fn config(id: usize, transport: Transport) -> CommConfig {
    let mut config = CommConfig::new(RUN, WorkerId(id as u32));
    config.transport = transport;
    config.link_timeout = 2 * PATIENCE;
    config
}

/// A new secret, and TLS with a new CA.
pub(crate) fn tls() -> Security {
    Credentials::generate(tempfile::tempdir().unwrap().path(), &[], 1).unwrap().load().unwrap()
}

pub(crate) fn cluster(size: usize, transport: Transport) -> Vec<Communicator> {
    cluster_with(size, transport, |_, _| ())
}

pub(crate) fn cluster_with(
    size: usize,
    transport: Transport,
    mut adjust: impl FnMut(usize, &mut CommConfig),
) -> Vec<Communicator> {
    let bind = |rank| {
        let mut config = config(rank, transport);
        adjust(rank, &mut config);
        Communicator::bind(config).unwrap()
    };
    (0..size).map(bind).collect()
}

pub(crate) fn peers(workers: &[Communicator]) -> Vec<Peer> {
    workers.iter().map(Communicator::peer).collect()
}

/// Each worker's view of the group of them all.
pub(crate) fn groups(workers: &[Communicator], channel: u32) -> Vec<Group> {
    workers.iter().map(|worker| worker.group(channel, &peers(workers)).unwrap()).collect()
}

/// Runs `work` for each of `items` at once, on a thread each.
pub(crate) fn each<I: Sync, T: Send>(items: &[I], work: impl Fn(&I) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub(crate) fn tag(sequence: u64) -> Tag {
    Tag { channel: 9, term: 1, sequence }
}

pub(crate) fn task(sequence: u64, operation: Operation) -> Task {
    Task::new(tag(sequence), operation, Priority::High)
}

/// The answer to a task that was submitted as a message.
pub(crate) struct Answer(mpsc::Receiver<Result<Arc<Buffer>, CommError>>);

impl Answer {
    pub(crate) fn get(self) -> Result<Arc<Buffer>, CommError> {
        self.0.recv_timeout(PATIENCE).expect("the task hangs")
    }
}

pub(crate) fn submit(port: &Port<CommMsg>, task: Task) -> Answer {
    let (sender, receiver) = mpsc::channel();
    let reply = Port::new(move |answer| drop(sender.send(answer)));
    port.send(CommMsg::Submit { task, reply });
    Answer(receiver)
}

/// Asks `worker` for its statistics until they satisfy `condition`.
pub(crate) fn until(worker: &Communicator, condition: impl Fn(&CommStats) -> bool) -> CommStats {
    let start = Instant::now();
    loop {
        let stats = worker.stats().unwrap();
        if condition(&stats) {
            return stats;
        }
        assert!(start.elapsed() < PATIENCE, "still {stats:#?}");
        std::thread::yield_now();
    }
}

/// Values of many magnitudes, whose sum depends on its brackets.
pub(crate) fn noise(random: &mut fastrand::Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| (random.f32() - 0.5) * (1 << random.u8(..12)) as f32).collect()
}

pub(crate) fn bits(values: &[f32]) -> &[u32] {
    bytemuck::cast_slice(values)
}
