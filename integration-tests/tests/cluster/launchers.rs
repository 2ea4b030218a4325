//! `launch` under the real `mpirun` and `torchrun`.

use std::fs;
use std::path::PathBuf;

use flockstep::Event;
use integration_tests::all;
use integration_tests::harness::{Cluster, Network, Signal};

use crate::hosts::{SECURE, hand_out_credentials};
use crate::{assert_mentions, cluster, endless};

/// The program that `variable` names, or else `name` on the `PATH`.
fn find(name: &str, variable: &str) -> PathBuf {
    let folders = Vec::from_iter(std::env::split_paths(&std::env::var_os("PATH").unwrap()));
    let on_path = folders.iter().map(|folder| folder.join(name)).find(|path| path.is_file());
    let found = std::env::var_os(variable).map(PathBuf::from).or(on_path);
    found.unwrap_or_else(|| panic!("{name} is neither on the PATH nor in {variable}"))
}

fn launch(cluster: &mut Cluster, ranks: u32, more: &str) -> String {
    let output =
        cluster.start(&format!("launch --run-dir run --min-workers {ranks} {more}")).exits(0);
    assert_eq!(all!(cluster, Event::StepCommitted { workers, .. } => workers), [ranks; 20]);
    cluster.assert_equals_reference();
    output
}

#[test]
#[ignore = "needs root, iproute2 and nftables; Open MPI"]
fn mpirun_forms_a_cluster_of_two_hosts_that_meet_through_the_run_directory() {
    let mpirun = find("mpirun.openmpi", "TEST_MPIRUN");
    let network = Network::new(2);
    let mut cluster = cluster("");
    hand_out_credentials(&mut cluster, &network);
    // It stands in for ssh, which takes a host and then the words of a command.
    let boot = network.hosts[1].boot(cluster.home());
    let boot = Vec::from_iter(boot.iter().map(|word| format!("'{}'", word.display()))).join(" ");
    fs::write(cluster.home().join("remote"), format!("shift; exec {boot} sh -c \"$*\"")).unwrap();

    let options = "--allow-run-as-root --bind-to none --host host-0:2,host-1:1 --mca plm_rsh_agent";
    cluster.on(&network.hosts[0]).through([mpirun]).through(options.split(' '));
    let output = launch(cluster.through(["sh remote"]), 3, SECURE);
    assert_mentions(&output, &["rank 2 of 3 under mpirun"]);
    assert!(cluster.journal.scheduler().0.starts_with("10.77.0.1:"));
}

#[test]
#[ignore = "needs root, iproute2 and nftables; torchrun"]
fn torchrun_forms_a_cluster_that_stays_on_loopback_and_needs_no_secret() {
    let torchrun = find("torchrun", "TEST_TORCHRUN");
    let network = Network::new(1);
    let mut cluster = cluster("");
    let options = "--standalone --nproc-per-node 2 --no-python";
    cluster.on(&network.hosts[0]).through([torchrun]).through(options.split(' '));
    assert_mentions(&launch(&mut cluster, 2, ""), &["rank 1 of 2 under torchrun"]);
    assert!(cluster.journal.scheduler().0.starts_with("127.0.0.1:"));
}

/// Starts two ranks with `launcher`, and sends it `signal`. The run must save its last step and leave
/// 75 in its status file. It gives the launcher's own status.
fn stop(launcher: PathBuf, options: &str, signal: Signal) -> Option<i32> {
    let network = Network::new(1);
    let mut cluster = endless("");
    cluster.on(&network.hosts[0]).through([launcher]).through(options.split(' '));
    let job = cluster.lead("launch", "--status-file status");
    cluster.journal.ready(2);
    cluster.journal.advance(3);
    job.signal(signal);
    let status = job.wait().code;
    assert_eq!(fs::read_to_string(cluster.home().join("status")).unwrap(), "75\n");
    cluster.assert_equals_reference();
    status
}

#[test]
#[ignore = "needs root, iproute2 and nftables; torchrun"]
fn torchrun_passes_on_sigterm_and_a_sigusr1_that_it_is_told_of_and_exits_1() {
    let torchrun = || find("torchrun", "TEST_TORCHRUN");
    let options = "--standalone --nproc-per-node 2 --no-python";
    assert_eq!(stop(torchrun(), options, Signal::TERM), Some(1));
    let options = format!("--signals-to-handle SIGTERM,SIGINT,SIGUSR1 {options}");
    assert_eq!(stop(torchrun(), &options, Signal::USR1), Some(1));
}

#[test]
#[ignore = "needs root, iproute2 and nftables; Open MPI, and version 5 in TEST_MPIRUN_5"]
fn open_mpi_4_and_5_pass_on_sigusr1_and_exit_75() {
    let five = std::env::var_os("TEST_MPIRUN_5").expect("TEST_MPIRUN_5 is set");
    for mpirun in [find("mpirun.openmpi", "TEST_MPIRUN"), five.into()] {
        let options = "--allow-run-as-root --oversubscribe --bind-to none -n 2";
        assert_eq!(stop(mpirun, options, Signal::USR1), Some(75));
    }
}
