//! A browser tab that stays open while a real run goes on, ends and comes back.

use flockstep::Event;
use flockstep_testing::Browser;
use integration_tests::harness::{Cluster, Etcd, Process, Signal, eventually, own_loopback};
use integration_tests::toy::Verdict;
use integration_tests::{all, next};

use super::dashboards;
use crate::{assert_mentions, cluster, endless};

fn open(run: &Process) -> Browser {
    Browser::open(&format!("http://{}/", dashboards(run)[0]))
}

/// Waits until the page shows a step that is committed after now.
#[track_caller]
fn goes_on(page: &mut Browser, cluster: &mut Cluster) {
    cluster.journal.skip_to_end();
    let step = cluster.journal.advance(1);
    let shown = "+document.querySelector('#figures b')?.innerText.replaceAll(',', '')";
    page.waits_for(&format!("{shown} >= {step}"));
    page.shows("#state", "training");
}

#[test]
#[ignore = "needs chromium"]
fn a_tab_follows_a_run_through_a_stop_and_a_resume_to_its_finish() {
    let mut cluster = cluster(
        "--steps 50 --checkpoint-every 10 --keep-checkpoints 2 --eval-every 10 --keep-best max:count",
    );
    let gate = cluster.director.gate(|call| call.computes(25));
    let run = cluster.run("--workers 1");
    let mut page = open(&run);
    page.shows("#figures", "Step 24of 50");
    cluster.start("checkpoint pin run --step 20").exits(0);
    page.shows("#checkpoints", "20 saved pinned");

    run.signal(Signal::TERM);
    run.says("stopping");
    gate.open();
    run.exits(75);
    let stopped = next!(cluster, Event::RunStopped { step, .. } => step);
    page.shows("#banner", &format!("The run was stopped at step {stopped} "));
    page.shows("#checkpoints", &format!("{stopped} saved"));

    let gate = cluster.director.gate(|call| call.computes(45));
    let run = cluster.run("--workers 1");
    page.shows("#figures", "Step 44of 50");
    gate.open();
    run.exits(0);
    page.shows("#banner", "The run finished at step 50 ");
    page.shows("#banner", "Take the checkpoint of step 10, the best. The last is of step 50.");
    page.shows("#events", "50 the run finished");
    assert_eq!(page.texts("#checkpoints td:first-child"), ["50", "40", "20", "10"]);

    cluster.start("report run").exits(0);
    let mut report = Browser::open(&format!("file://{}", cluster.path("report.html").display()));
    for part in ["#figures", "#checkpoints .pill"] {
        assert_eq!(report.texts(part), page.texts(part));
    }
}

#[test]
#[ignore = "needs chromium"]
fn a_tab_hears_of_a_failure_with_its_cause_and_its_step() {
    let mut cluster = cluster("--steps 50");
    let gate = cluster.director.gate(|call| call.computes(7));
    cluster.director.inject(Verdict::Fail, |call| call.computes(8));
    let run = cluster.run("--workers 1 --max-restarts 1");
    let mut page = open(&run);
    page.shows("#figures", "Step 6of 50");
    gate.open();
    run.exits(1);
    page.shows("#state", "failed");
    page.shows("#banner b", "the toy was told to fail");
    page.shows("#banner", "The run failed after step 7 ");
}

#[test]
#[ignore = "needs chromium"]
fn the_launcher_tells_a_tab_of_a_failure_that_no_scheduler_lives_to_tell() {
    let mut cluster = endless("").undirected();
    let run = cluster.run("--workers 1 --max-restarts 0");
    let mut page = open(&run);
    goes_on(&mut page, &mut cluster);
    let (_, scheduler) = cluster.journal.scheduler();
    cluster.signal(scheduler, Signal::KILL);
    run.exits(1);
    page.shows("#banner b", "the scheduler failed");
}

#[test]
#[ignore = "needs chromium"]
fn a_tab_hears_of_a_stop_that_does_not_wait_for_its_checkpoint() {
    for has_launcher in [true, false] {
        let mut cluster = cluster("--steps 50");
        let _gate = cluster.director.gate(|call| call.computes(7));
        let (run, _worker) = match has_launcher {
            true => (cluster.run("--workers 1"), None),
            false => (cluster.scheduler("127.0.0.1:0", ""), Some(cluster.worker(""))),
        };
        let mut page = open(&run);
        page.shows("#figures", "Step 6of 50");
        // A second signal that comes at once is taken for the same.
        eventually("the run to end", || {
            run.signal(Signal::INT);
            all!(cluster, Event::RunStopped { .. } => ()).pop()
        });
        run.exits(75);
        page.shows("#events", "6 the run was stopped, with no checkpoint");
    }
}

#[test]
#[ignore = "needs chromium, and etcd in TEST_ETCD"]
fn a_tab_goes_on_through_a_failover() {
    let etcd = Etcd::start(own_loopback());
    let mut cluster = endless("").undirected();
    cluster.variables.push(("FLOCKSTEP_ETCD", etcd.url.clone()));
    cluster.variables.push(("FLOCKSTEP_ETCD_LEASE", "5s".into()));
    let leader = cluster.scheduler("127.0.0.1:0", "");
    let standby = cluster.lead("scheduler", "");
    standby.says("standing by");
    let _worker = cluster.start("worker --etcd-key run");
    let mut page = open(&leader);
    goes_on(&mut page, &mut cluster);

    drop(leader);
    standby.says("the dashboard is at");
    goes_on(&mut page, &mut cluster);
    page.shows("#events", "a new scheduler took the place of a lost one");
    standby.signal(Signal::TERM);
    standby.exits(75);
    page.shows("#state", "stopped");
}

#[test]
#[ignore = "needs chromium"]
fn a_report_of_two_runs_of_one_name_tells_them_apart() {
    let mut cluster = cluster("").undirected();
    for (dir, steps) in [("a/run", 3), ("b/run", 5)] {
        cluster.start(&format!("run --run-dir {dir} --steps {steps} --workers 1")).exits(0);
    }
    assert_mentions(&cluster.start("report a/run nowhere").exits(2), &["nowhere"]);
    cluster.start("report a/run b/run").exits(0);
    let file = cluster.home().join("report.html");
    let mut page = Browser::open(&format!("file://{}", file.display()));
    page.shows("#compared", "a/run finished 3 ");
    page.shows("#compared", "b/run finished 5 ");
}
