//! A tab that stays open while its run goes on, ends and comes back.

use flockstep_observe::{Dashboard, Monitor, Stored};
use flockstep_security::{Secret, Security};
use flockstep_testing::Browser;
use serde_json::json;

use super::assert_drawn;
use crate::{Run, commit, joined, left, saved, scheduler_started, start, steps, stopped};

fn watch(run: &Run, security: &Security) -> ((Monitor, Dashboard), Browser) {
    let (served, address) = run.serve("127.0.0.1", security);
    (served, Browser::open(&format!("http://{address}/")))
}

async fn finish((monitor, dashboard): (Monitor, Dashboard)) {
    monitor.finish().await;
    dashboard.finish().await;
}

#[test]
#[ignore = "needs chromium"]
fn a_live_run_says_what_it_waits_for_and_then_that_it_does_not_answer() {
    let run = Run::new();
    let (served, mut page) = watch(&run, &Security::default());
    assert_drawn(&mut page);
    page.shows("#banner", "The run is healthy.");

    *run.mock.waits.lock() = true;
    page.shows("#banner", "The run is waiting for worker 0. Worker 0 is silent.");
    *run.mock.is_stuck.lock() = true;
    page.shows("#banner", "The scheduler does not say what it is doing.");
    drop(served);
    page.shows("#banner", "The run has not answered since");
    page.shows("#figures", "Step 300of 400 Loss 0.25 Samples a second – ");
}

#[tokio::test]
#[ignore = "needs chromium"]
async fn a_stop_is_shown_with_the_last_figures_and_the_tab_goes_on_after_a_resume() {
    // The start-up takes 100 s, and then each step 1 s.
    let idle = (0..99).map(|_| json!({"event": "memory_planned", "bytes": 1}));
    let run = Run::of([start(0)].into_iter().chain(idle).chain(steps(5).skip(1)));
    let (served, mut page) = watch(&run, &Security::default());
    page.shows("#figures", "Step 5of 400 Loss 1 Samples a second 8 ");

    *run.mock.checkpoints.lock() = Some(vec![Stored { step: 6, ..Stored::default() }]);
    run.append([commit(6, 0.5), saved(6), stopped(6)]);
    finish(served).await;
    page.shows("#banner", "The run was stopped at step 6");
    page.waits_for("runs[0].isOffline");
    page.shows("#state", "stopped");
    page.shows("#figures", "Step 6of 400 Loss 0.5 Samples a second 8 Checkpoint 6 ");
    page.shows("#events", "6 the run was stopped, and resumes after step 6");

    run.append([scheduler_started(), start(6), commit(7, 0.25)]);
    let _served = run.serve("127.0.0.1", &Security::default());
    page.shows("#state", "training");
    page.shows("#figures", "Step 7of");
}

#[tokio::test]
#[ignore = "needs chromium"]
async fn a_tab_in_the_background_hears_of_the_end_though_no_timer_of_its_runs() {
    let run = Run::of(steps(5));
    let (served, mut page) = watch(&run, &Security::default());
    page.shows("#figures", "Step 5of");
    page.eval("Object.defineProperty(document, 'hidden', {value: true}); setTimeout = () => {}");
    run.append([json!({"event": "run_failed", "cause": "the disk is full"})]);
    finish(served).await;
    page.waits_for("document.title.includes('failed')");
}

#[test]
#[ignore = "needs chromium"]
fn the_page_goes_on_while_text_is_selected_and_keeps_the_selection() {
    let run = Run::of(steps(5).chain([left(0, "first\nof two lines")]));
    let (_served, mut page) = watch(&run, &Security::default());
    page.shows("#banner", "The run needs attention. The latest fault was at step 5: worker 0 left");
    page.eval(
        "document.querySelector('#events details').open = true;
         getSelection().selectAllChildren(document.querySelector('#events pre'))",
    );
    run.append([commit(6, 1.0), left(1, "second"), commit(7, 1.0)]);
    page.shows("#figures", "Step 7of");
    page.shows("#events", "worker 1 left: second");
    assert_eq!(page.eval("getSelection().toString()"), "worker 0 left: first\nof two lines");
}

#[test]
#[ignore = "needs chromium"]
fn the_token_form_shows_nothing_of_the_run_and_always_answers() {
    let (run, secret) = (Run::new(), Secret::generate().unwrap());
    let security = Security::with_secret(secret.clone());
    let (served, mut page) = watch(&run, &security);
    page.shows("#login", "--credentials DIR, --secret-file FILE or FLOCKSTEP_SECRET");
    page.submit("#token", secret.expose());
    page.shows("#refusal", "Nothing was sent.");
    page.submit("#token", &Secret::generate().unwrap().viewing_token());
    page.shows("#refusal", "That is not this run's token.");
    assert!(!page.texts("body")[0].contains("bold"));

    drop(served);
    page.submit("#token", &secret.viewing_token());
    page.shows("#refusal", "The run does not answer.");
    let _served = run.serve("127.0.0.1", &security);
    assert_drawn(&mut page);
    assert!(page.texts("#login").is_empty());
}

#[test]
#[ignore = "needs chromium"]
fn a_run_whose_steps_are_not_finite_needs_attention_until_one_is() {
    let skipped = |step| {
        let mut commit = commit(step, 0.0);
        (commit["loss"], commit["count"]) = (json!(null), json!(0));
        [json!({"event": "step_skipped", "step": step, "reason": "it gave NaN"}), commit]
    };
    let run = Run::of(steps(5).chain((6..=9).flat_map(skipped)));
    let (_served, mut page) = watch(&run, &Security::default());
    page.shows("#banner", "The run needs attention. No step since step 5 has been finite");
    page.shows("#figures", "Loss NaN");
    run.append([commit(10, 1.0)]);
    page.shows("#banner", "The run is healthy.");
}

#[test]
#[ignore = "needs chromium"]
fn steps_that_a_rewind_will_leave_out_are_no_part_of_the_time_left() {
    let rewound = |skip| json!({"event": "rewound", "from": 5, "to": 5, "skip": skip, "kept": []});
    let run = Run::of(steps(5).chain([rewound([10, 300]), rewound([200, 374])]));
    let (_served, mut page) = watch(&run, &Security::default());
    page.shows("#figures", "30 s left");
}

#[test]
#[ignore = "needs chromium"]
fn a_worker_that_holds_the_run_up_comes_first_though_it_is_not_silent() {
    let run = Run::of((0..3).map(joined).chain(steps(5)));
    *run.mock.state.lock() = Some("waiting for workers 1, 2 to compute step 6");
    let (_served, mut page) = watch(&run, &Security::default());
    page.shows("#tally", "2 awaited");
    assert_eq!(page.texts("#workers td.name"), ["1", "2", "0"]);
}

#[test]
#[ignore = "needs chromium"]
fn the_page_is_not_blank_before_its_first_answer() {
    let run = Run::of(steps(1));
    let (report, file) = (run.report(), run.folder.path().join("live.html"));
    let (head, rest) = report.split_once("id=\"data\">").unwrap();
    let (_, tail) = rest.split_once("</script>").unwrap();
    let unanswered = "<script>fetch = () => new Promise(() => {})</script>";
    std::fs::write(&file, format!("{head}id=\"data\"></script>{unanswered}{tail}")).unwrap();
    Browser::open(&format!("file://{}", file.display())).shows("#banner", "Asking the run");
}
