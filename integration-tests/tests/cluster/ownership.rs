//! No run takes or deletes another's work, and no other user reaches a run.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use flockstep::Event;
use flockstep_checkpoint::read_weights;
use integration_tests::harness::Cluster;
use integration_tests::next;
use rustix::process::Uid;

use crate::store_tools::{listed, tool};
use crate::{assert_mentions, cluster};

const SETTINGS: &str = "--checkpoint-every 5 --keep-checkpoints 1";

fn store_of(cluster: &Cluster) -> String {
    format!("--store {}", cluster.home().join("store").display())
}

#[test]
fn a_live_runs_store_is_refused_to_another_even_before_its_first_save() {
    let (mut first, mut second) = (cluster(SETTINGS), cluster(SETTINGS));
    let gate = first.director.gate(|call| call.computes(2));
    let run = first.run("--store store");
    gate.reached();
    assert_mentions(&second.run(&store_of(&first)).exits(2), &["in use by the live run"]);
    assert!(!second.path("run.json").exists());
    gate.open();
    run.exits(0);
}

#[test]
fn a_run_that_goes_on_in_anothers_store_leaves_that_ones_checkpoints_its_own() {
    let (mut first, mut second) = (cluster(SETTINGS), cluster(&format!("{SETTINGS} --steps 40")));
    first.finish("--store store");
    second.finish(&store_of(&first));
    next!(second, Event::CheckpointRestored { step: 20, .. });
    let steps = listed(&mut second, "run").into_iter().map(|artifact| artifact["step"].clone());
    assert_eq!(Vec::from_iter(steps), [20, 40]);

    tool(&mut first, "export run -o own", 0);
    let [exported, own] = [first.home().join("own"), first.path("model.safetensors")];
    assert_eq!(read_weights(&exported).unwrap(), read_weights(&own).unwrap());
    let extended = first.run("--store store --steps 50").exits(2);
    assert_mentions(&extended, &["after step 20 are not this run's"]);
}

#[test]
fn a_directory_that_was_moved_aside_keeps_its_checkpoints_from_one_in_its_place() {
    let mut cluster = cluster(SETTINGS);
    cluster.finish("--store store");
    fs::rename(cluster.path(""), cluster.home().join("old")).unwrap();
    cluster.run("--store store --steps 30").exits(0);
    assert_mentions(&tool(&mut cluster, "export old", 0), &["step-0000000020"]);
}

#[test]
fn no_output_goes_over_a_file_of_a_run() {
    let mut cluster = cluster("");
    cluster.finish("");
    std::os::unix::fs::symlink(cluster.path("events.jsonl"), cluster.home().join("link")).unwrap();
    let journal = fs::read(cluster.path("events.jsonl")).unwrap();
    for command in ["report", "checkpoint export"] {
        for output in ["run/events.jsonl", "run/logs/../run.json", "link", "run/checkpoints/x"] {
            let refusal = cluster.start(&format!("{command} run -o {output}")).exits(2);
            assert_mentions(&refusal, &["give another -o"]);
        }
        cluster.start(&format!("{command} run -o run/mine")).exits(0);
    }
    assert_eq!(fs::read(cluster.path("events.jsonl")).unwrap(), journal);
}

#[test]
fn a_directory_that_is_deleted_during_its_run_is_made_whole_again() {
    let mut cluster = cluster("--checkpoint-every 5");
    let gate = cluster.director.gate(|call| call.computes(7));
    let run = cluster.run("");
    next!(cluster, Event::CheckpointSaved { step: 5 });
    gate.reached();
    fs::rename(cluster.path(""), cluster.home().join("bin")).unwrap();
    gate.open();
    assert_mentions(&run.exits(0), &["were deleted during the run"]);
    assert_eq!(cluster.assert_equals_reference(), 20);
    tool(&mut cluster, "verify run", 0);
}

#[test]
fn the_model_is_written_while_the_last_save_is_tried_until_it_works() {
    let mut cluster = cluster("--store store");
    let gate = cluster.director.gate(|call| call.computes(20));
    let run = cluster.run("");
    gate.reached();
    let chunks = cluster.home().join("store/chunks");
    drop(fs::remove_dir_all(&chunks));
    fs::write(&chunks, "in the way").unwrap();
    gate.open();
    next!(cluster, Event::Waiting { reason } if reason.contains("the store"));
    assert!(cluster.path("model.safetensors").exists());
    fs::remove_file(chunks).unwrap();
    run.exits(0);
    tool(&mut cluster, "verify run", 0);
}

#[test]
fn a_best_metric_that_does_not_exist_is_refused_with_those_that_do() {
    let mut cluster = cluster("--eval-every 2 --keep-best max:acuracy");
    assert_mentions(&cluster.run("").exits(2), &["no metric is called acuracy", "loss"]);
}

#[test]
#[ignore = "needs root"]
fn another_user_is_refused_on_every_port() {
    assert!(rustix::process::geteuid().is_root(), "only root can act as another user");
    let mut cluster = cluster("");
    let gate = cluster.director.gate(|call| call.computes(2));
    let run = cluster.run("");
    let (scheduler, _) = cluster.journal.scheduler();
    gate.reached();
    run.says("http://");
    let output = run.output();
    let dashboard = output.split_once("http://").unwrap().1.split_once('/').unwrap().0;

    // A socket belongs to the user of the thread that makes it.
    let ask = |user, address: &str, request: &[u8]| {
        let converse = || {
            rustix::thread::set_thread_uid(Uid::from_raw(user)).unwrap();
            let (mut socket, mut answer) = (TcpStream::connect(address).unwrap(), [0; 12]);
            socket.write_all(request).unwrap();
            socket.read_exact(&mut answer).ok().map(|()| answer)
        };
        std::thread::scope(|scope| scope.spawn(converse).join().unwrap())
    };
    let page = b"GET /data.json HTTP/1.1\r\nHost: localhost\r\n\r\n";
    assert_eq!(ask(0, dashboard, page), Some(*b"HTTP/1.1 200"));
    assert_eq!(ask(65534, dashboard, page), Some(*b"HTTP/1.1 403"));
    let grpc = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
    assert!(ask(0, &scheduler, grpc).is_some());
    assert_eq!(ask(65534, &scheduler, grpc), None);

    let status = std::thread::scope(|scope| {
        let connect = || {
            rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let (address, security) = (scheduler.parse().unwrap(), Default::default());
            runtime.unwrap().block_on(flockstep_security::grpc::connect(address, &security))
        };
        scope.spawn(connect).join().unwrap()
    });
    assert_mentions(&status.unwrap_err().to_string(), &["belongs to another user"]);
    gate.open();
    run.exits(0);
}
