//! Standby schedulers and a real etcd. On a busy machine a lease may lapse by itself, so no test
//! counts terms or assumes who leads.

use flockstep::{Credentials, Event};
use integration_tests::harness::{
    Cluster, Etcd, Network, Process, Signal, eventually, own_loopback,
};
use integration_tests::{all, next};

use crate::{assert_mentions, cluster, endless};

fn elect(cluster: &mut Cluster, etcd: &Etcd) {
    cluster.variables.push(("FLOCKSTEP_ETCD", etcd.url.clone()));
    cluster.variables.push(("FLOCKSTEP_ETCD_LEASE", "3s".into()));
}

/// Starts a leader and then `standbys`.
fn schedulers(cluster: &mut Cluster, standbys: usize) -> Vec<Process> {
    let mut all = vec![cluster.scheduler("127.0.0.1:0", "")];
    all.extend((0..standbys).map(|_| cluster.lead("scheduler", "")));
    all[1..].iter().for_each(|standby| standby.says("standing by"));
    all
}

fn worker(cluster: &mut Cluster, more: &str) -> Process {
    cluster.start(&format!("worker --etcd-key run {more}"))
}

/// A job under `launch`, whose ranks each have a scheduler and a worker.
fn two_ranks(cluster: &mut Cluster) -> Vec<Process> {
    let job = [("WORLD_SIZE", "2"), ("MASTER_ADDR", "127.0.0.1")];
    cluster.variables.extend(job.map(|(name, value)| (name, value.into())));
    Vec::from(["0", "1"].map(|rank| {
        cluster.variables.push(("RANK", rank.into()));
        cluster.lead("launch", "")
    }))
}

fn take_leader(cluster: &mut Cluster, schedulers: &mut Vec<Process>) -> Process {
    let (_, pid) = cluster.journal.scheduler();
    schedulers.remove(schedulers.iter().position(|one| one.pid() == pid).unwrap())
}

/// Waits until a scheduler other than `old` has `workers` and has committed with them.
#[track_caller]
fn await_successor(cluster: &mut Cluster, old: u32, workers: usize) {
    eventually("another leader", || (cluster.journal.scheduler().1 != old).then_some(()));
    cluster.journal.ready(workers);
    cluster.journal.advance(3);
}

/// Stops the run, and checks that the journal is one scheduler's at a time and has the reference's bits.
#[track_caller]
fn stop_and_verify(cluster: &mut Cluster, mut schedulers: Vec<Process>, workers: Vec<Process>) {
    let leader = take_leader(cluster, &mut schedulers);
    cluster.stop_and_verify(leader);
    for process in schedulers.into_iter().chain(workers) {
        process.exits(75);
    }
    cluster.journal.assert_one_writer_at_a_time();
}

#[test]
#[ignore = "needs etcd, in TEST_ETCD"]
fn a_standby_takes_over_from_a_killed_leader_and_no_worker_reads_a_checkpoint() {
    let etcd = Etcd::start(own_loopback());
    let mut cluster = endless("--checkpoint-every 7");
    elect(&mut cluster, &etcd);
    let mut schedulers = schedulers(&mut cluster, 2);
    let workers = Vec::from([(); 2].map(|()| worker(&mut cluster, "")));
    cluster.journal.ready(2);
    next!(cluster, Event::CheckpointSaved { .. });

    let killed = take_leader(&mut cluster, &mut schedulers).pid();
    await_successor(&mut cluster, killed, 2);
    assert_eq!(all!(cluster, Event::CheckpointRestored { step, .. } => step), [0; 0]);
    assert_mentions(&cluster.start("status run").exits(0), &["2 active"]);
    assert_mentions(&cluster.run("").exits(2), &["in use"]);
    stop_and_verify(&mut cluster, schedulers, workers);
}

#[test]
#[ignore = "needs etcd, in TEST_ETCD"]
fn a_frozen_leader_wakes_as_a_standby_and_writes_nothing() {
    let etcd = Etcd::start(own_loopback());
    // Only etcd can tell the workers in time.
    let mut cluster = endless("--checkpoint-every 7 --heartbeat-timeout 5m");
    elect(&mut cluster, &etcd);
    let mut schedulers = schedulers(&mut cluster, 1);
    let workers = Vec::from([(); 2].map(|()| worker(&mut cluster, "")));
    cluster.journal.ready(2);
    cluster.journal.advance(3);

    let frozen = take_leader(&mut cluster, &mut schedulers);
    frozen.signal(Signal::STOP);
    await_successor(&mut cluster, frozen.pid(), 2);
    frozen.signal(Signal::CONT);
    frozen.says("leads no more");
    schedulers.push(frozen);
    next!(cluster, Event::CheckpointSaved { .. });
    stop_and_verify(&mut cluster, schedulers, workers);
}

#[test]
#[ignore = "needs root, iproute2 and nftables; etcd, in TEST_ETCD"]
fn a_leader_that_is_cut_off_with_a_worker_stops_and_one_history_survives() {
    let network = Network::new(2);
    let [cut, other] = &network.hosts[..] else { unreachable!() };
    let etcd = other.enter(|| Etcd::start(other.ip));
    // The leader evicts the others well within its lease, and trains on with its own worker.
    let mut cluster = endless("--checkpoint-every 7 --heartbeat-timeout 1s").undirected();
    cluster.variables.push(("FLOCKSTEP_ETCD", etcd.url.clone()));
    cluster.variables.push(("FLOCKSTEP_ETCD_LEASE", "4s".into()));
    let keys = cluster.home().join("keys");
    Credentials::generate(&keys, &[], 1).unwrap();
    cluster.variables.push(("FLOCKSTEP_CREDENTIALS", keys.display().to_string()));
    let first = cluster.on(cut).scheduler("0.0.0.0:0", "");
    let second = cluster.on(other).lead("scheduler --listen 0.0.0.0:0", "");
    second.says("standing by");
    let workers = Vec::from([cut, other, other].map(|host| worker(cluster.on(host), "")));
    cluster.journal.ready(3);
    cluster.journal.advance(3);

    network.isolate(0);
    await_successor(&mut cluster, first.pid(), 2);
    first.says("leads no more");
    network.heal();
    cluster.journal.ready(3);
    first.says("standing by");
    stop_and_verify(&mut cluster, vec![first, second], workers);
}

#[test]
#[ignore = "needs etcd, in TEST_ETCD"]
fn training_stops_while_etcd_is_down_and_goes_on_when_it_is_back() {
    let mut cluster = endless("--checkpoint-every 7");
    let ip = own_loopback();
    let made = Credentials::generate(&cluster.home().join("etcd"), &[ip.to_string()], 1).unwrap();
    let [ca, cert, key] = [made.ca, made.certificate, made.key].map(|f| f.display().to_string());
    let tls =
        format!("--client-cert-auth --trusted-ca-file {ca} --cert-file {cert} --key-file {key}");
    let mut etcd = Etcd::start_with(ip, "https", &tls);
    cluster.variables.extend([
        ("ETCDCTL_CACERT", ca),
        ("ETCDCTL_CERT", cert),
        ("ETCDCTL_KEY", key),
    ]);
    elect(&mut cluster, &etcd);
    let schedulers = schedulers(&mut cluster, 1);
    let workers = Vec::from([(); 2].map(|()| worker(&mut cluster, "")));
    cluster.journal.ready(2);
    cluster.journal.advance(3);

    // Only a scheduler that does not lead says this, as it may have while etcd was starting.
    let waits = |scheduler: &Process| scheduler.output().matches("waiting for etcd").count();
    let before = Vec::from_iter(schedulers.iter().map(waits));
    etcd.kill();
    for (scheduler, before) in schedulers.iter().zip(before) {
        eventually("no scheduler to lead", || (waits(scheduler) > before).then_some(()));
    }
    let events = cluster.journal.events().len();
    let status = cluster.start("status run --timeout 300ms").exits(1);
    assert_mentions(&status, &["etcd fails"]);
    assert_eq!(cluster.journal.events().len(), events);
    cluster.journal.skip_to_end();
    etcd.restart();
    next!(cluster, Event::SchedulerStarted { .. });
    cluster.journal.ready(2);
    assert_eq!(all!(cluster, Event::CheckpointRestored { step, .. } => step), [0; 0]);
    stop_and_verify(&mut cluster, schedulers, workers);
}

#[test]
#[ignore = "needs etcd, in TEST_ETCD"]
fn a_patch_reaches_a_successor_that_has_only_the_store_and_etcd() {
    const SETTINGS: &str = "--steps 30 --schedule-length 30steps";
    let etcd = Etcd::start(own_loopback());
    let mut calm = cluster(SETTINGS);
    calm.finish("--steps 10");
    let calm = calm.finish("--set lr=0.005 --allow-change lr");

    let mut cluster = cluster(SETTINGS);
    elect(&mut cluster, &etcd);
    cluster.variables.push(("FLOCKSTEP_ETCD_KEY", "apart".into()));
    let shared = "--store store --min-workers 2";
    let first = cluster.lead("scheduler", &format!("{shared} --run-dir elsewhere"));
    let early = cluster.start("worker");
    eventually("a worker", || {
        cluster.start("status apart").wait().output.contains("1 active").then_some(())
    });
    assert_mentions(&cluster.start("patch apart lr=0.005 --after 10").exits(0), &["applied"]);

    let unshared = cluster.lead("scheduler", "").exits(2);
    assert_mentions(&unshared, &["shared folder", "S3", "--etcd-key"]);
    assert_mentions(&cluster.lead("scheduler", &format!("{shared} --seed 9")).exits(2), &["seed"]);
    assert!(!cluster.path("").exists(), "only a leader writes its run directory");

    let [second, third] = [(); 2].map(|()| cluster.lead("scheduler", shared));
    [&second, &third].into_iter().for_each(|standby| standby.says("standing by"));
    drop(first);
    let late = cluster.start("worker");
    for process in [second, third, early, late] {
        process.exits(0);
    }
    assert_eq!(cluster.summary(), calm);
}

#[test]
#[ignore = "needs etcd, in TEST_ETCD"]
fn a_job_under_launch_takes_no_other_jobs_ranks_and_outlives_the_rank_that_leads_it() {
    let etcd = Etcd::start(own_loopback());
    let mut cluster = endless("");
    elect(&mut cluster, &etcd);
    let mut ranks = two_ranks(&mut cluster);
    cluster.journal.ready(2);
    cluster.journal.advance(3);

    cluster.variables.extend([("MASTER_PORT", "9".into()), ("LOCAL_RANK", "1".into())]);
    assert_mentions(&cluster.lead("launch", "").exits(2), &["job"]);

    let killed = take_leader(&mut cluster, &mut ranks).pid();
    await_successor(&mut cluster, killed, 1);
    stop_and_verify(&mut cluster, ranks, Vec::new());
}

#[test]
#[ignore = "needs etcd, in TEST_ETCD"]
fn a_rank_replaces_a_worker_that_dies_while_a_dead_leaders_lease_stands() {
    let etcd = Etcd::start(own_loopback());
    let mut cluster = endless("--checkpoint-every 7");
    elect(&mut cluster, &etcd);
    let mut ranks = two_ranks(&mut cluster);
    let workers = cluster.journal.ready(2);
    next!(cluster, Event::CheckpointSaved { .. });

    let killed = take_leader(&mut cluster, &mut ranks).pid();
    workers.iter().for_each(|worker| _ = cluster.try_signal(worker.pid, Signal::KILL));
    ranks[0].says("and is replaced");
    await_successor(&mut cluster, killed, 1);
    stop_and_verify(&mut cluster, ranks, Vec::new());
}

#[test]
#[ignore = "needs etcd, in TEST_ETCD"]
fn a_run_finishes_though_a_member_of_etcd_never_answers() {
    let etcd = Etcd::start(own_loopback());
    let silent = std::net::TcpListener::bind((own_loopback(), 0)).unwrap();
    let mut cluster = cluster("");
    let urls = format!("http://{},{}", silent.local_addr().unwrap(), etcd.url);
    cluster.variables.push(("FLOCKSTEP_ETCD", urls));
    for process in [cluster.lead("scheduler", ""), worker(&mut cluster, "")] {
        process.exits(0);
    }
    cluster.assert_equals_reference();
}

#[test]
#[ignore = "needs etcd, in TEST_ETCD"]
fn three_members_with_a_password_outlast_the_loss_of_their_leader_and_the_runs() {
    let mut cluster = endless("--checkpoint-every 7");
    let signer = Credentials::generate(&cluster.home().join("etcd"), &[], 1).unwrap().key;
    let tokens = format!("jwt,priv-key={},sign-method=HS256", signer.display());
    let mut members = Etcd::members::<3>(
        own_loopback(),
        "http",
        &format!("--bcrypt-cost 4 --auth-token {tokens}"),
    );
    eventually("etcd's election", || members[0].control("endpoint health"));
    for command in [
        "user add root:master",
        "user add trainer --new-user-password s3:cret",
        "role add runs",
        "role grant-permission runs --prefix=true readwrite /flockstep/",
        "user grant-role trainer runs",
        "auth enable",
    ] {
        members[0].control(command).unwrap_or_else(|| panic!("etcdctl {command}"));
    }
    let urls = Vec::from_iter(members.iter().map(|member| &*member.url)).join(",");
    cluster.variables.push(("FLOCKSTEP_ETCD", urls));
    assert_mentions(&cluster.lead("scheduler", "").exits(2), &["ETCDCTL_USER"]);
    cluster.variables.push(("ETCDCTL_USER", "trainer:guess".into()));
    let refusal = cluster.lead("scheduler", "").exits(2);
    assert!(refusal.contains("invalid user ID or password") && !refusal.contains("guess"));

    cluster.variables.push(("ETCDCTL_USER", "trainer:s3:cret".into()));
    let mut ranks = two_ranks(&mut cluster);
    cluster.journal.ready(2);
    // A change to etcd's roles ends the signed tokens that it has given.
    let renewal = "--user root:master role add readers";
    members[0].control(renewal).unwrap();
    cluster.journal.advance(3);
    let leads = |member: &Etcd| {
        member
            .control("--user root:master endpoint status")
            .is_some_and(|it| it.contains(", true, "))
    };
    members[eventually("etcd's leader", || members.iter().position(leads))].kill();
    let killed = take_leader(&mut cluster, &mut ranks).pid();
    await_successor(&mut cluster, killed, 1);
    assert_eq!(all!(cluster, Event::CheckpointRestored { step, .. } => step), [0; 0]);
    stop_and_verify(&mut cluster, ranks, Vec::new());
}

#[test]
fn an_etcd_that_never_answers_is_named_and_nothing_is_made() {
    let silent = std::net::TcpListener::bind((own_loopback(), 0)).unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    let mut cluster = cluster("");
    let flags = format!("--etcd {url} --join-timeout 1ms");
    let (scheduler, worker) = (cluster.lead("scheduler", &flags), worker(&mut cluster, &flags));
    drop(silent);
    for process in [scheduler, worker] {
        assert_mentions(&process.exits(1), &[&url, "--join-timeout"]);
    }
    assert_mentions(
        &cluster.lead("scheduler", &format!("{flags} --etcd-lease 1500ms")).exits(2),
        &["--etcd-lease"],
    );
    assert!(!cluster.path("").exists());
}
