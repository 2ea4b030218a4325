//! The page, as headless Chromium draws it.

use std::fs;
use std::process::Command;

use flockstep_security::{Secret, Security};

use crate::server::await_journal;
use crate::{Run, commit};

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync \
    --disable-background-networking --disable-component-update --no-proxy-server \
    --virtual-time-budget=900 --dump-dom";

/// The page at `url`, without its scripts, once they have run.
fn open(run: &Run, url: &str) -> String {
    let mut chromium = Command::new(std::env::var_os("TEST_CHROMIUM").unwrap_or("chromium".into()));
    chromium.args(FLAGS.split_whitespace());
    chromium.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
    chromium.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    chromium.arg(format!("--user-data-dir={}", run.folder.path().join("profile").display()));
    let output = chromium.arg(url).output().expect("chromium is on the PATH, or in TEST_CHROMIUM");
    assert!(output.status.success(), "{output:?}");
    let page = String::from_utf8_lossy(&output.stdout);
    assert!(!page.contains("id=\"made\""), "a user's text became an element");
    page.split("<script").next().unwrap().into()
}

#[track_caller]
fn assert_drawn(page: &str, more: &str) {
    let text = crate::MARKUP.replace('<', "&lt;").replace('>', "&gt;");
    for expected in [
        &format!("<h1 id=\"name\">{text}</h1>"),
        &format!("<td class=\"words\">{text}</td>"),
        &format!("<h2>{text}<span"),
        &format!("<span class=\"key red\">worker 1 left: {text}</span>"),
        "<b>300</b><span class=\"dim\">of 400</span>",
        "<b>0.25</b>",
        ">evaluation 0.75<",
        ">saved<",
        "<path class=\"curve blue\" d=\"M",
        "<path class=\"curve green\" d=\"M",
        more,
    ] {
        assert!(page.contains(expected), "no {expected} in {page}");
    }
    assert_eq!(page.matches("class=\"fault\"").count(), 3, "each chart marks the fault");
    assert!(!page.contains("NaN") && !page.contains("undefined"), "{page}");
}

#[test]
#[ignore = "needs chromium"]
fn a_live_run_is_drawn_with_its_fault_and_says_what_it_waits_for() {
    let run = Run::new();
    let (_served, address) = run.serve("127.0.0.1", &Security::default());
    await_journal(address, "");
    let page = open(&run, &format!("http://{address}/"));
    assert_drawn(&page, "The run is waiting for worker 0.");
    assert!(page.contains(">silent<"), "{page}");
}

#[test]
#[ignore = "needs chromium"]
fn a_report_is_the_same_page_in_one_file() {
    let run = Run::new();
    let (file, html) = (run.folder.path().join("report.html"), run.report());
    assert!(!html.contains(" src=\"") && !html.contains("stylesheet"));
    fs::write(&file, html).unwrap();
    let page = open(&run, &format!("file://{}", file.display()));
    assert_drawn(&page, ">unfinished<");
}

#[test]
#[ignore = "needs chromium"]
fn a_long_run_whose_first_loss_is_merged_away_still_gets_a_log_scale() {
    let run = Run::of((1..=2000).map(|step| commit(step, if step == 1 { 200.0 } else { 1.0 })));
    let file = run.folder.path().join("report.html");
    fs::write(&file, run.report()).unwrap();
    let page = open(&run, &format!("file://{}", file.display()));
    assert!(page.contains("aria-pressed=\"true\""), "{page}");
}

#[test]
#[ignore = "needs chromium"]
fn with_a_secret_the_page_asks_for_the_token_and_shows_nothing() {
    let (run, secret) = (Run::new(), Secret::generate().unwrap());
    let (_served, address) = run.serve("127.0.0.1", &Security::with_secret(secret.clone()));
    await_journal(address, &secret.viewing_token());
    let page = open(&run, &format!("http://{address}/"));
    assert!(
        page.contains("<form id=\"login\" class=\"card\">") && !page.contains("bold"),
        "{page}"
    );
}
