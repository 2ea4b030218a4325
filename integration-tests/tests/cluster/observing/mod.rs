//! What a run shows of itself: its metrics, its files, its logs, and what it waits for.

mod page;
mod remote;

use std::collections::BTreeSet;
use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::mpsc;

use flockstep::config::Length;
use flockstep::{ErrorKind, Event};
use integration_tests::harness::{Process, Signal, eventually, own_loopback};
use integration_tests::next;
use integration_tests::toy::{self, Verdict};
use serde_json::Value;

use crate::{assert_mentions, cluster, endless};

/// The address in each line that names the dashboard.
fn dashboards(process: &Process) -> Vec<String> {
    process.says("the dashboard is at http://");
    let address = |rest: &str| Some(rest.split_once('/')?.0.to_owned());
    process.output().split("the dashboard is at http://").skip(1).filter_map(address).collect()
}

/// The answer, which is empty while nothing listens.
fn get(address: &str, path: &str, token: &str) -> String {
    let mut answer = String::new();
    if let Ok(mut stream) = TcpStream::connect(address) {
        let headers = format!("Host: localhost\r\nAuthorization: Bearer {token}");
        write!(stream, "GET {path} HTTP/1.1\r\n{headers}\r\n\r\n").ok();
        stream.read_to_string(&mut answer).ok();
    }
    answer
}

#[track_caller]
fn assert_json(lines: &str) {
    for line in lines.lines() {
        let line: Value = serde_json::from_str(line).unwrap_or_else(|_| panic!("{line}"));
        assert!(["timestamp", "level", "message"].iter().all(|key| line[key].is_string()));
    }
}

#[test]
fn one_scrape_has_every_actor_of_every_worker_and_outlasts_the_scheduler() {
    let mut cluster = endless("--checkpoint-every 20 --min-workers 2").undirected();
    let run = cluster.run(&format!("--workers 2 --dashboard {}:0", own_loopback()));
    let address = dashboards(&run).remove(0);
    let of_worker = |id| {
        [
            format!("flockstep_device_phase_seconds_count{{worker=\"{id}\",phase=\"update\"}}"),
            format!("flockstep_comm_run_seconds_count{{worker=\"{id}\",priority=\"high\"}}"),
            format!("flockstep_checkpoint_seconds_count{{worker=\"{id}\","),
        ]
    };
    let own = ["flockstep_scheduler_steps_total ", "flockstep_run_step "].map(String::from);
    let wanted = [&own[..], &of_worker(0), &of_worker(1)].concat();
    let has_all = || {
        let text = get(&address, "/metrics", "");
        let has =
            |name: &String| text.lines().any(|it| it.starts_with(name) && !it.ends_with(" 0"));
        wanted.iter().all(has).then_some(())
    };
    eventually("every metric", has_all);
    eventually("where a step's time goes", || {
        let answer = get(&address, "/data.json", "");
        let data: Value = serde_json::from_str(answer.split_once("\r\n\r\n")?.1).ok()?;
        let spent = |part: &str| data["usage"]["workers"]["0"][part].as_f64() > Some(0.0);
        ["compute", "communication", "update"].into_iter().all(spent).then_some(())
    });

    let (_, scheduler) = cluster.journal.scheduler();
    cluster.signal(scheduler, Signal::KILL);
    let again = eventually("another dashboard", || dashboards(&run).get(1).cloned());
    assert_eq!(again, address);
    eventually("every metric again", has_all);
}

#[test]
fn an_evaluation_that_is_not_finite_is_in_its_event_on_the_terminal_and_a_fault_in_the_report() {
    let mut cluster = cluster("--steps 2 --set nan-validation=true").undirected();
    let output = cluster.run("--workers 1").exits(0);
    let (live, summary) = output.split_once("finished 2 steps").unwrap();
    assert_mentions(live, &["warning: the evaluation of step 2 is not finite", "loss NaN"]);
    assert_mentions(summary, &["loss NaN"]);
    assert!(next!(cluster, Event::Evaluated { metrics, .. } => metrics["loss"]).is_nan());
    cluster.start("report run").exits(0);
    let report = fs::read_to_string(cluster.path("report.html")).unwrap();
    assert_mentions(&report, &["\"fault_count\":1,", "\"latest\":\"NaN\""]);
}

#[test]
fn a_finished_run_leaves_a_trace_of_all_workers_tensorboard_json_logs_and_a_report() {
    let mut cluster = cluster("--steps 5 --set compute-ms=1 --min-workers 2").undirected();
    cluster.variables.push(("RUST_LOG", "flockstep::events=debug".into()));
    let output = cluster.run("--workers 2 --trace --log-format json").exits(0);
    let log = fs::read_to_string(cluster.path("logs/scheduler.log")).unwrap();
    assert_json(&(output + &log));
    assert_eq!(log.matches("step_committed").count(), 5, "{log}");

    let trace: Vec<Value> =
        serde_json::from_slice(&fs::read(cluster.path("trace.json")).unwrap()).unwrap();
    let named = |name: &'static str| trace.iter().filter(move |event| event["name"] == name);
    let last = named("update").filter(|span| span["args"]["step"] == 5);
    assert_eq!(BTreeSet::from_iter(last.map(|span| span["pid"].as_u64())).len(), 2);
    assert_eq!(named("step").count(), 5);
    let board = fs::read(cluster.path("tensorboard/events.out.tfevents.0.flockstep")).unwrap();
    assert_eq!(String::from_utf8_lossy(&board).matches("train/loss").count(), 5);

    cluster.start("report run").exits(0);
    let report = fs::read_to_string(cluster.path("report.html")).unwrap();
    assert_mentions(&report, &[&cluster.summary().digest.to_string()]);
    assert_mentions(&cluster.start("report nowhere").exits(2), &["nowhere"]);
    assert_mentions(&cluster.start("report run -o no/where").exits(1), &["no/where"]);
    fs::write(
        cluster.path("events.jsonl"),
        "{}\n{\"event\":\"waiting\",\"reason\":\"\",\"time\":1}",
    )
    .unwrap();
    assert_mentions(&cluster.start("report run").exits(0), &["warning: ", "line 1 of"]);
    fs::remove_file(cluster.path("events.jsonl")).unwrap();
    assert_mentions(&cluster.start("report run").exits(1), &["events.jsonl"]);
}

#[test]
fn with_json_logs_a_failure_is_json_too_and_has_the_workers_own_words() {
    let mut cluster = cluster("");
    cluster.director.inject(Verdict::Fail, |call| call.computes(1));
    let output = cluster.run("--workers 1 --max-restarts 0 --log-format json").exits(1);
    let log = fs::read_to_string(cluster.path("logs/worker-0.log")).unwrap();
    assert_mentions(output.lines().last().unwrap(), &["\"ERROR\"", "the toy was told to fail"]);
    assert_json(&(output + &log));
}

#[test]
fn the_dashboard_is_guarded_as_the_other_ports_are_and_can_be_off() {
    let mut cluster = endless("").undirected();
    let open = cluster.run("--dashboard 0.0.0.0:0").exits(2);
    assert_mentions(&open, &["0.0.0.0", "--insecure"]);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = cluster.run(&format!("--dashboard {}", taken.local_addr().unwrap())).exits(2);
    assert_mentions(&taken, &["another --dashboard"]);
    assert_mentions(&cluster.start("token").exits(2), &["--credentials"]);

    let quiet = cluster.run("--dashboard off --tensorboard false --steps 1").exits(0);
    assert!(!quiet.contains("dashboard") && !cluster.path("tensorboard").exists(), "{quiet}");

    let secret = "a secret of twenty letters";
    cluster.variables.push(("FLOCKSTEP_SECRET", secret.into()));
    let (token, run) = (cluster.start("token").exits(0), cluster.run("--dashboard 0.0.0.0:0"));
    run.says("travel in clear");
    let address = dashboards(&run).remove(0);
    assert!(get(&address, "/metrics", "").starts_with("HTTP/1.1 401"));
    eventually("a worker's metrics", || {
        get(&address, "/metrics", token.trim()).contains("{worker=\"0\"").then_some(())
    });
    assert!(!run.output().contains(secret) && !run.output().contains(token.trim()));
}

#[test]
fn a_step_that_stands_still_names_its_worker() {
    let mut cluster = endless("--heartbeat-timeout 4s");
    let gate = cluster.director.gate(|call| call.computes(3));
    let run = cluster.run("--workers 1");
    next!(cluster, Event::Waiting { reason } if reason == "worker 0 to compute step 3");
    run.says("waiting: worker 0 to compute step 3");
    assert_mentions(&cluster.start("status run").exits(0), &["waiting for worker 0", "step 3"]);
    gate.open();
    cluster.journal.advance(2);
    let status = cluster.start("status run").exits(0);
    assert!(!status.contains("to compute step 3"), "{status}");
}

#[test]
fn a_run_inside_a_program_has_the_dashboard_and_takes_a_patch() {
    let mut cluster = cluster("").undirected();
    let mut config = flockstep::default_config(&toy::factory()).unwrap();
    (config.run_dir, config.workers) = (cluster.home().join("run"), 2);
    config.length = Length::Steps(1 << 40);
    let (ready, urls) = mpsc::channel();
    let run = flockstep::Run::new(config, toy::factory())
        .dashboard((Ipv4Addr::LOCALHOST, 0), move |url| ready.send(url).unwrap());
    let drainer = run.drainer();
    let training = std::thread::spawn(|| run.finish());

    let url = urls.recv().unwrap();
    let address = url.trim_start_matches("http://").trim_end_matches('/');
    next!(cluster, Event::StepCommitted { workers: 2, .. });
    assert_mentions(&get(address, "/", ""), &["200 OK", "<html"]);
    assert_mentions(&get(address, "/metrics", ""), &["flockstep_scheduler_steps_total"]);
    assert_mentions(&cluster.start("patch run lr=0.005").exits(0), &["applied"]);
    next!(cluster, Event::Patched { .. });
    drainer.drain();
    assert_eq!(training.join().unwrap().unwrap_err().kind(), ErrorKind::Stopped);
}

#[test]
fn a_run_inside_a_program_shows_no_dashboard_to_other_hosts_without_a_secret() {
    let (cluster, mut config) = (cluster(""), flockstep::default_config(&toy::factory()).unwrap());
    config.run_dir = cluster.home().join("run");
    let run = flockstep::Run::new(config, toy::factory());
    let refusal = run.dashboard((Ipv4Addr::UNSPECIFIED, 0), drop).finish().unwrap_err();
    assert_mentions(&refusal.to_string(), &["0.0.0.0", "give the run a secret"]);
    assert!(!cluster.home().join("run").exists());
}
