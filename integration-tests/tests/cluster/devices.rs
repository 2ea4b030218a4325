//! Workers on accelerators, and on devices of several kinds. The toy only pretends to have them.

use flockstep::{Event, WorkerId};
use integration_tests::harness::{Cluster, Signal};
use integration_tests::toy::{Point, Verdict};
use integration_tests::{all, next};

use crate::{assert_mentions, cluster, endless};

fn probed(cluster: &mut Cluster) -> Vec<(WorkerId, String)> {
    let mut devices = all!(cluster, Event::WorkerProbed { worker, device, .. } => (worker, device));
    devices.sort();
    devices
}

#[test]
fn sums_that_leave_their_device_in_buckets_give_the_serial_loops_bits() {
    for (transport, devices) in [("shm", "wgpu,cpu,wgpu"), ("tcp", "wgpu,wgpu"), ("shm", "wgpu")] {
        let mut cluster = cluster(
            "--steps 2 --micro-batches 3 --micro-batch-size 1 --set size=270001 --set tokens=[1] --set validation=1",
        );
        let workers = devices.split(',').count();
        cluster
            .finish(&format!("--device {devices} --min-workers {workers} --transport {transport}"));
        cluster.assert_equals_reference();
    }
}

#[test]
fn a_gradient_that_is_not_finite_is_traced_on_a_device_too() {
    let mut cluster = cluster("--device wgpu");
    cluster.director.inject(Verdict::NanGradient, |call| call.micro_batch() == Some((3, 2)));
    assert_mentions(&cluster.run("").exits(1), &["step 3", "micro-batch 2"]);
}

#[test]
fn auto_starts_a_worker_on_each_gpu_and_a_replacement_on_the_same_one() {
    let mut cluster = endless("--device auto --set gpus=2");
    let run = cluster.run("");
    let victim = cluster.journal.ready(2).into_iter().find(|member| member.id == WorkerId(1));
    cluster.signal(victim.unwrap().pid, Signal::KILL);
    next!(cluster, Event::WorkerReady { worker, .. } if worker == WorkerId(2));
    run.signal(Signal::TERM);
    run.exits(75);
    let expected = [(0, "cuda:0"), (1, "cuda:1"), (2, "cuda:1")];
    assert_eq!(probed(&mut cluster), expected.map(|(id, device)| (WorkerId(id), device.into())));
    assert_eq!(all!(cluster, Event::MixedDevices { kinds } => kinds), [[""; 0]; 0]);

    let listing = cluster.start("devices --set gpus=2").exits(0);
    assert_mentions(&listing, &["cpu ", "cuda:1  pretend", "GiB"]);
}

#[test]
fn a_run_with_no_flags_takes_every_gpu_and_keeps_its_kind_of_device_when_it_resumes() {
    let mut on_gpus = cluster("");
    let output = on_gpus.run("--set gpus=2 --min-workers 2").exits(0);
    assert_mentions(&output, &["training on cuda:0,cuda:1 (pretend)"]);
    assert_eq!(probed(&mut on_gpus).len(), 2);
    assert_mentions(&on_gpus.run("--steps 25").exits(2), &["has trained on pretend", "--device"]);
    assert_mentions(&on_gpus.run("--steps 25 --set gpus=1").exits(0), &["training on cuda:0 ("]);

    let mut on_cpu = cluster("");
    on_cpu.finish("");
    on_cpu.finish("--steps 25 --set gpus=2");
    assert_eq!(probed(&mut on_cpu), []);
}

#[test]
fn accumulated_leaves_give_one_result_on_any_workers_and_another_than_the_tree() {
    let digest = |flags| cluster("--micro-batches 7").finish(flags).digest;
    let alone = digest("--accumulate 3 --workers 1");
    assert_eq!(digest("--accumulate 3 --workers 2 --min-workers 2"), alone);
    assert_eq!(digest("--accumulate 3 --workers 4 --min-workers 4 --transport tcp"), alone);
    assert_ne!(digest("--workers 1"), alone);
}

#[test]
fn devices_of_two_kinds_have_one_state_at_each_check_and_at_the_end() {
    let mut cluster = cluster("--checkpoint-every 7 --eval-every 9 --check-every 1000");
    let summary = cluster.finish("--device cpu,cuda,cpu --min-workers 3");
    assert!(!summary.reproducible);
    assert_eq!(all!(cluster, Event::MixedDevices { kinds } => kinds.len()), [2]);
    assert_eq!(all!(cluster, Event::ReplicaDiverged { worker, .. } => worker), []);
    assert_eq!(all!(cluster, Event::CheckpointFailed { cause, .. } => cause), [""; 0]);
    assert_eq!(all!(cluster, Event::WorkerReady { worker, .. } => worker).len(), 3);

    // The two CPUs lead, and then all three agree.
    let checks =
        all!(cluster, Event::ReplicasChecked { step, workers, .. } if step > 0 => (step, workers));
    assert_eq!(checks, [7, 9, 14, 18, 20].map(|step| [(step, 2), (step, 3)]).concat());
    assert_eq!(cluster.checkpoint().snapshot.digest(), summary.digest);
    assert_ne!(summary.digest, cluster.reference().train_to(20).digest());
}

#[test]
fn a_fault_within_a_kind_is_told_from_rounding() {
    let mut cluster = endless("--check-every 5");
    let run = cluster.run("--device cpu,cpu,cpu,cpu,cuda,cuda,cuda --min-workers 7");
    let victim =
        cluster.journal.ready(7).into_iter().find(|member| member.id == WorkerId(5)).unwrap();
    let mut armed = true;
    cluster.director.inject(Verdict::Corrupt, move |call| {
        call.pid == victim.pid
            && matches!(call.point, Point::Apply { .. })
            && std::mem::take(&mut armed)
    });
    next!(cluster, Event::ReplicaDiverged { .. });
    next!(cluster, Event::ReplicasChecked { workers: 7, .. });
    run.signal(Signal::TERM);
    run.exits(75);
    let found =
        all!(cluster, Event::ReplicaDiverged { worker, majority, .. } => (worker, majority));
    assert_eq!(found, [(victim.id, true)]);
}

#[test]
fn a_launch_with_too_few_workers_for_the_shares_is_refused_and_one_with_enough_says_their_size() {
    // The units have 8, 4 and 4 bytes.
    let mut cluster = cluster("--set size=2");
    let more = "--shard optimizer --device cuda:0 --set gpus=1 --set memory=12";
    let output = cluster.run(&format!("{more} --workers 2")).exits(2);
    let advice = "at least 3 workers (--workers, or more ranks), or fewer --shard-copies";
    assert_mentions(&output, &[advice]);
    cluster.finish(&format!("{more} --workers 3 --min-workers 3"));
    assert_eq!(all!(cluster, Event::MemoryPlanned { bytes } => bytes), [12]);
    assert_eq!(all!(cluster, Event::SharesHeld { copies, hosts, .. } => (copies, hosts)), [(2, 1)]);
}
