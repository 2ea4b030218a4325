//! `deploy/kubernetes.yaml` under Kubernetes' own controllers.

use flockstep::Event;
use integration_tests::all;
use integration_tests::harness::{Cluster, Kubernetes, Network};

use crate::cluster;
use crate::hosts::hand_out_credentials;

const MANIFEST: &str = include_str!("../../../deploy/kubernetes.yaml");
const SETTINGS: &str = "--steps 400 --set gpus=1";

/// Waits until four pods train, under a scheduler of a later term than `after`. It gives that term,
/// and the name and the node of the pod that has the scheduler.
#[track_caller]
fn await_four(
    kubernetes: &mut Kubernetes,
    cluster: &mut Cluster,
    after: usize,
) -> (usize, String, usize) {
    let term = |cluster: &mut Cluster| all!(cluster, Event::SchedulerStarted { .. } => ()).len();
    kubernetes.until(cluster, "four pods", |kubernetes, cluster| {
        let ready = cluster.journal.members().iter().filter(|member| member.ready).count();
        term(cluster) > after && ready == 4 && kubernetes.running().count() == 4
    });
    cluster.journal.advance(2);
    let address = cluster.journal.scheduler().0;
    let leads = |(_, node): &(&str, usize)| address.starts_with(&format!("10.77.0.{}:", node + 1));
    let (pod, node) = kubernetes.running().find(leads).unwrap();
    (term(cluster), pod.into(), node)
}

#[test]
#[ignore = "needs root, iproute2 and nftables; etcd, in TEST_ETCD; Kubernetes, in TEST_KUBE_APISERVER"]
fn a_job_trains_on_through_the_loss_of_its_first_pod_and_of_a_node_and_both_are_replaced() {
    let network = Network::new(6);
    let mut pods = cluster(SETTINGS);
    hand_out_credentials(&mut pods, &network);
    let (mut kubernetes, pace) = (Kubernetes::start(&network, &mut pods, ""), pods.director.pace());
    kubernetes.kubectl("apply -f -", MANIFEST);
    let (term, first, _) = await_four(&mut kubernetes, &mut pods, 0);
    assert!(first.starts_with("train-0-"), "{first}");

    kubernetes.kubectl(&format!("delete pod {first} --wait=false"), "");
    let (term, _, node) = await_four(&mut kubernetes, &mut pods, term);
    println!("the first pod's eviction stopped training for {:.1} s", pods.journal.longest_pause());

    kubernetes.lose(node);
    await_four(&mut kubernetes, &mut pods, term);
    println!("the scheduler's node stopped training for {:.1} s", pods.journal.longest_pause());
    assert_eq!(all!(pods, Event::CheckpointRestored { .. } | Event::RunStopped { .. } => ()), []);

    drop(pace);
    kubernetes.until(&mut pods, "the Job's success", |kubernetes, _| {
        let conditions = "get job train -o jsonpath={.status.conditions[*].type}";
        kubernetes.kubectl(conditions, "").contains("SuccessCriteriaMet")
    });
    pods.journal.assert_one_writer_at_a_time();
    let alone = cluster(SETTINGS).undirected().finish("--workers 1 --device cuda");
    assert_eq!(pods.summary().digest, alone.digest);
}
