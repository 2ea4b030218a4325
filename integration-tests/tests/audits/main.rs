//! Devices that compute wrong numbers, bad data, and the way back from both.

mod devices;
mod reports;
mod rewinds;

use integration_tests::harness::Cluster;

fn cluster(settings: &str) -> Cluster {
    Cluster::new(env!("CARGO_BIN_EXE_toy"), &format!("--audits true {settings}"))
}

#[track_caller]
fn assert_ends_undisturbed(cluster: &Cluster) {
    let summary = cluster.summary();
    assert_eq!(summary.digest, cluster.reference().train_to(summary.steps).digest());
}

#[track_caller]
fn assert_mentions(text: &str, words: &[&str]) {
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} are not all in:\n{text}");
}
