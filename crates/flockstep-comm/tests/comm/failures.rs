//! Disagreement, cancellation, timeouts and bad input.

use std::net::TcpListener;
use std::sync::{Arc, Barrier, mpsc::channel};
use std::time::Duration;

use flockstep_buffer::BufferError;
use flockstep_comm::{
    Array, CommActor, CommError, Communicator, Compression, Endpoint, EndpointError, Group, Peer,
    ReduceOp, RunId, Transport, Values, WorkerId,
};
use flockstep_core::message::comm::{CommMsg, Operation};
use flockstep_core::{Pool, Port};
use ractor::{Actor, ActorProcessingErr, ActorRef, SupervisionEvent};
use tokio::sync::mpsc;

use crate::harness::{
    PATIENCE, TRANSPORTS, cluster, cluster_with, config, each, groups, peers, submit, tag, task,
    tls, until,
};

const SUM: ReduceOp = ReduceOp::Sum;

#[test]
fn ranks_that_disagree_all_get_an_error_that_names_the_difference() {
    type Odd = fn(&Group) -> Result<(), CommError>;
    let cases: [(Odd, [&str; 3]); 7] = [
        (|it| it.all_reduce(&[0_f32; 9], SUM).wait().map(drop), ["length", "9 el", "30000 el"]),
        (|it| it.all_reduce(&[0_f32; 0], SUM).wait().map(drop), ["length", " 0 el", "30000 el"]),
        (|it| it.all_reduce(&vec![0; 30_000], SUM).wait().map(drop), ["type", "i32", "f32"]),
        (|it| it.all_gather(&vec![0_f32; 30_000]).wait().map(drop), ["operation", "Gather", "Sum"]),
        (|it| it.barrier().wait(), ["operation", "Barrier", "AllReduce"]),
        (
            |it| it.all_reduce(&vec![0_f32; 30_000], ReduceOp::Max).wait().map(drop),
            ["operation", "Max", "Sum"],
        ),
        (
            |it| {
                let call = it.all_reduce(&vec![0_f32; 30_000], SUM);
                call.compression(Compression::Int8).wait().map(drop)
            },
            ["compression", "int8", "none"],
        ),
    ];
    for transport in TRANSPORTS {
        let workers = cluster(3, transport);
        let groups = groups(&workers, 0);
        for (odd, words) in cases {
            let errors = each(&groups, |group| match group.rank() {
                1 => odd(group),
                _ => group.all_reduce(&vec![0_f32; 30_000], SUM).wait().map(drop),
            });
            for error in errors.into_iter().map(|it| it.unwrap_err().to_string()) {
                assert!(words.iter().all(|word| error.contains(word)), "{error}");
            }
        }
        for sum in each(&groups, |group| group.all_reduce(&[1], SUM).wait()) {
            assert_eq!(*sum.unwrap(), [3]);
        }
        for worker in &workers {
            until(worker, |stats| stats.unmatched == 0);
        }
    }
}

#[test]
fn ranks_that_disagree_on_the_group_are_told() {
    let workers = cluster(3, Transport::Auto);
    let all = peers(&workers);
    let groups = [(0, &all[..2]), (1, &all[..]), (2, &all[..])];
    let outcomes =
        each(&groups, |(rank, members)| workers[*rank].group(0, members)?.barrier().wait());
    for error in outcomes.into_iter().map(|it| it.unwrap_err().to_string()) {
        assert!(error.contains("disagree on the group"), "{error}");
    }
}

#[test]
fn a_cancel_reaches_peers_early_and_late_and_frees_every_buffer() {
    for transport in TRANSPORTS {
        // The limit keeps the transfer from finishing.
        let workers =
            cluster_with(3, transport, |_, it| it.bandwidth_limit = 100_000.try_into().ok());
        let groups = groups(&workers, 0);
        let start = |rank: usize| groups[rank].all_reduce(&vec![1_f32; 4 << 20], SUM).start();
        let (first, second) = (start(0), start(1));
        until(&workers[1], |stats| stats.bytes_received > 2_000);
        first.cancel();
        for outcome in [first.wait(), second.wait(), start(2).wait()] {
            assert_eq!(outcome.map(drop), Err(CommError::Cancelled { by: WorkerId(0) }));
        }
        for worker in &workers {
            until(worker, |stats| worker.pool().stats().live_bytes + stats.unmatched == 0);
        }
    }
}

#[test]
fn a_cancel_at_any_moment_never_lets_a_peer_succeed_with_wrong_data() {
    let mut random = fastrand::Rng::with_seed(1);
    for transport in TRANSPORTS {
        let workers = cluster(2, transport);
        let groups = groups(&workers, 0);
        for round in 0..40_u8 {
            let received = groups[1].recv::<u8>(0, 3 << 20).start();
            let sent = groups[0].send(1, &vec![round; 3 << 20]).start();
            (0..random.u8(..30)).for_each(|_| drop(workers[0].stats()));
            sent.cancel();
            let sent = sent.wait();
            // The pool hands out the same memory again, if the peer has let go of it.
            workers[0].pool().take(3 << 20).unwrap().fill(255);
            match received.wait() {
                Ok(bytes) => assert!(*bytes == vec![round; 3 << 20]),
                Err(error) => assert_eq!(Err(error), sent),
            }
        }
    }
}

#[test]
fn a_timeout_or_a_drop_ends_the_task_on_its_peers_too() {
    let workers = cluster(2, Transport::Auto);
    let groups = groups(&workers, 0);
    let after = Duration::from_millis(1);
    let timed_out = Err(CommError::TimedOut { on: WorkerId(0), after });
    assert_eq!(groups[0].barrier().timeout(after).wait(), timed_out);
    // Until the peer has heard, it can still pass the barrier. A probe follows the news on its link.
    let be_heard = || groups[0].connect(PATIENCE).unwrap();
    be_heard();
    assert_eq!(groups[1].barrier().wait(), timed_out);

    drop(groups[0].barrier().start());
    assert_eq!(workers[0].stats().unwrap().failed, 2);
    be_heard();
    let cancelled = CommError::Cancelled { by: WorkerId(0) };
    assert_eq!(groups[1].barrier().wait(), Err(cancelled.clone()));

    let never_sent =
        submit(&workers[1].port(), task(0, Operation::Receive { from: workers[0].peer() }));
    workers[0].port().send(CommMsg::Cancel { tag: tag(0) });
    assert_eq!(never_sent.get().unwrap_err(), cancelled);
}

#[test]
fn a_rank_that_cannot_copy_its_values_fails_the_call_everywhere_and_stays_in_step() {
    struct Vast;

    impl Values for Vast {
        type Element = i32;

        fn to_array(&self, pool: &Pool) -> Result<Array<i32>, BufferError> {
            pool.take(1 << 60).map(Array::from)
        }
    }

    let workers = cluster(2, Transport::Auto);
    let [short, other] = &groups(&workers, 0)[..] else { unreachable!() };
    let errors = [
        short.all_reduce(&Vast, SUM).wait().unwrap_err(),
        other.all_reduce(&[1], SUM).timeout(PATIENCE).wait().unwrap_err(),
        short.all_gather(&Vast).id(4).wait().unwrap_err(),
        other.all_gather(&[1]).id(4).timeout(PATIENCE).wait().unwrap_err(),
        short.send(1, &Vast).wait().unwrap_err(),
        other.recv::<i32>(0, 1).timeout(PATIENCE).wait().unwrap_err(),
    ];
    for error in errors {
        assert!(matches!(error, CommError::OutOfMemory { on: WorkerId(0), .. }), "{error}");
    }
    for sum in each(&[short, other], |group| group.all_reduce(&[2], SUM).timeout(PATIENCE).wait()) {
        assert_eq!(*sum.unwrap(), [4]);
    }
}

#[test]
fn a_peer_that_is_late_by_more_than_a_queue_of_failures_is_told_of_each() {
    let workers = cluster(2, Transport::Auto);
    // A task that cannot be planned is never announced, so only its own worker knows of it.
    let groups = groups(&workers, 0);
    let roots = 2..2_000;
    roots.clone().for_each(|root| drop(groups[0].broadcast(root, &[1]).wait().unwrap_err()));
    for root in roots {
        let error = groups[1].broadcast(0, &[1]).timeout(PATIENCE).wait().unwrap_err();
        assert!(error.to_string().ends_with(&format!("no rank {root}")), "{error}");
    }
}

#[test]
fn a_send_that_has_succeeded_arrives_though_its_sender_stops() {
    // More than any socket holds.
    const SENDS: u64 = 400;
    let plain = TRANSPORTS.map(|transport| (transport, Default::default()));
    for (transport, security) in plain.into_iter().chain([(Transport::Tcp, tls())]) {
        let mut workers = cluster_with(2, transport, |_, it| it.security = security.clone());
        let (from, to) = (workers[0].peer(), workers[1].peer());
        let receive =
            |number| submit(&workers[1].port(), task(number, Operation::Receive { from }));
        let received: Vec<_> = (0..SENDS).map(receive).collect();
        until(&workers[0], |stats| stats.unmatched == SENDS as usize);

        // The receiver's thread is held up, and reads nothing between two meetings here.
        let gate = Arc::new(Barrier::new(2));
        let held = Arc::clone(&gate);
        workers[1].port().send(CommMsg::Stats(Port::new(move |_| {
            held.wait();
            held.wait();
        })));
        gate.wait();
        let sender = workers.remove(0);
        let port = sender.port();
        let data = Arc::new(sender.pool().copy_of(&[7_u8; 32_000]).unwrap());
        let send = |number| submit(&port, task(number, Operation::Send { to, data: data.clone() }));
        let sent: Vec<_> = (0..SENDS).map(send).collect();
        let done = || sender.stats().unwrap().done;
        while done() != done() {}

        let stopping = std::thread::spawn(|| drop(sender));
        let answers = || {
            let (reply, answer) = channel();
            port.send(CommMsg::Stats(Port::new(move |_| reply.send(()).unwrap())));
            answer.recv().is_ok()
        };
        while answers() {}
        gate.wait();
        stopping.join().unwrap();

        let outcomes = sent.into_iter().zip(received).map(|(sent, it)| (sent.get(), it.get()));
        let promised: Vec<_> = outcomes.filter(|(sent, _)| sent.is_ok()).collect();
        assert!((1..SENDS as usize).contains(&promised.len()), "{}", promised.len());
        promised.into_iter().for_each(|(_, received)| assert!(received.unwrap()[..] == data[..]));
    }
}

#[test]
fn bad_input_is_named_and_harms_nothing() {
    let workers = cluster(2, Transport::Auto);
    let groups = groups(&workers, 0);
    let says = |error: CommError, words| assert!(error.to_string().contains(words), "{error}");
    says(workers[0].group(1, &[workers[1].peer()]).unwrap_err(), "not a member");
    says(groups[0].send(0, &[1]).wait().unwrap_err(), "to itself");
    says(groups[0].recv::<f32>(7, 1).wait().unwrap_err(), "no rank 7");
    says(groups[0].recv::<f32>(1, usize::MAX).wait().unwrap_err(), "would not fit");
    says(workers[0].zeros::<f64>(1 << 60).unwrap_err(), "cannot allocate");
    let twice = workers[0].group(2, &[workers[0].peer(); 2]).unwrap();
    says(twice.barrier().wait().unwrap_err(), "in the group twice");
    for group in &groups {
        says(group.broadcast(2, &[1]).wait().unwrap_err(), "no rank 2");
        says(group.all_reduce(&[1_u8], SUM).wait().unwrap_err(), "u8 cannot be reduced");
    }
    let first = groups[0].barrier().id(5).start();
    says(groups[0].barrier().id(5).wait().unwrap_err(), "another task has the tag");
    groups[1].barrier().id(5).wait().unwrap();
    first.wait().unwrap();
}

#[test]
fn bad_settings_are_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut settings = config(0, Transport::Auto);
    settings.listen = taken.local_addr().unwrap();
    let error = Endpoint::bind(settings.clone()).unwrap_err();
    assert!(error.to_string().contains(&settings.listen.to_string()), "{error}");
    settings.queue_limit = 0;
    assert!(matches!(Endpoint::bind(settings), Err(EndpointError::QueueLimit(0))));
}

#[test]
fn the_wrong_worker_on_a_port_refuses_the_link() {
    let me = Communicator::bind(config(0, Transport::Auto)).unwrap();
    let mut foreign = config(1, Transport::Auto);
    foreign.run = RunId(2);
    for (settings, cause) in [
        (foreign, "belongs to run 0000000000000002"),
        (config(5, Transport::Auto), "it is worker 5, and worker 0 dialled worker 1"),
    ] {
        let other = Communicator::bind(settings).unwrap();
        let peers = [Peer { id: WorkerId(1), address: other.peer().address }].into();
        let error = submit(&me.port(), task(0, Operation::Probe { peers })).get().unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(other.stats().unwrap().links, []);
    }
}

#[test]
fn a_peer_that_never_answers_is_unreachable_and_can_be_dialled_again() {
    for transport in TRANSPORTS {
        let hasty =
            cluster_with(1, transport, |_, it| it.link_timeout = Duration::from_millis(400));
        // It is bound, so the kernel accepts for it, but it does not run.
        let frozen = Endpoint::bind(config(1, transport)).unwrap();
        let members = [hasty[0].peer(), frozen.peer()];
        let group = hasty[0].group(0, &members).unwrap();
        let error = group.barrier().wait().unwrap_err();
        assert!(error.to_string().contains("silent for the `link_timeout`"), "{error}");

        // It comes late to the task that failed, and in time for the next.
        let woken = Communicator::start(frozen).unwrap().group(0, &members).unwrap();
        assert_eq!(woken.barrier().wait(), Err(error));
        each(&[group, woken], |group| group.barrier().wait().unwrap());
    }
}

struct Supervisor;

impl Actor for Supervisor {
    type Msg = ();
    type State = mpsc::UnboundedSender<String>;
    type Arguments = Self::State;

    async fn pre_start(
        &self,
        _: ActorRef<()>,
        it: Self::State,
    ) -> Result<Self::State, ActorProcessingErr> {
        Ok(it)
    }

    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<()>,
        event: SupervisionEvent,
        failures: &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        if let SupervisionEvent::ActorFailed(_, error) = event {
            failures.send(error.to_string())?;
        }
        Ok(())
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_panic_on_its_thread_fails_the_actor_and_answers_every_task() {
    let (sender, mut failures) = mpsc::unbounded_channel();
    let (supervisor, _) = Actor::spawn(None, Supervisor, sender).await.unwrap();
    let endpoint = Endpoint::bind(config(0, Transport::Auto)).unwrap();
    let other = Communicator::bind(config(1, Transport::Auto)).unwrap();
    let (actor, _) =
        Actor::spawn_linked(None, CommActor, endpoint, supervisor.get_cell()).await.unwrap();
    let port = Port::from(actor);

    let waiting = submit(&port, task(0, Operation::Receive { from: other.peer() }));
    port.send(CommMsg::Stats(Port::new(|_| panic!("planted"))));
    let failure = tokio::time::timeout(PATIENCE, failures.recv()).await.unwrap().unwrap();
    assert_eq!(failure, "the communication thread panicked: planted");
    assert_eq!(waiting.get().unwrap_err(), CommError::Stopped { on: WorkerId(0) });
}
