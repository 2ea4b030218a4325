//! The page, as a user sees it in Chromium.

mod charts;
mod health;
mod live;
mod workers;

use std::fs;

use flockstep_testing::Browser;

use crate::{MARKUP, Run, no_warnings};

/// Opens the report of `runs`.
fn report_of(runs: &[&Run]) -> Browser {
    let sources = Vec::from_iter(runs.iter().map(|run| run.source.clone()));
    let file = runs[0].folder.path().join("report.html");
    let html = flockstep_observe::report(&sources, &no_warnings()).unwrap();
    assert!(!html.contains(" src=\"") && !html.contains("stylesheet"), "it needs no other file");
    fs::write(&file, html).unwrap();
    Browser::open(&format!("file://{}", file.display()))
}

fn count(page: &mut Browser, selector: &str) -> usize {
    page.texts(selector).len()
}

/// The page of [`Run::new`], live or in a report.
#[track_caller]
fn assert_drawn(page: &mut Browser) {
    page.shows("#figures", "Step 300of 400 Loss 0.25 Samples a second 8 Checkpoint 300");
    for selector in ["#name", "#about", "#workers", "#curves h2", "#events"] {
        page.shows(selector, MARKUP);
    }
    assert_eq!(count(page, "#made"), 0, "a user's text became an element");
    page.shows("#curves .legend", "evaluation 0.75");
    assert_eq!(count(page, ".chart .curve"), 4);
    assert_eq!(count(page, ".chart .fault"), 3, "each chart marks the fault");
    let all = page.eval("document.querySelector('main').outerHTML").to_string();
    assert!(!["NaN", "undefined", "null"].iter().any(|word| all.contains(word)), "{all}");
}

/// No element reaches beyond the window or has to be scrolled sideways.
#[track_caller]
fn assert_fits_a_phone(page: &mut Browser) {
    page.resize(390);
    let beyond = "[...document.querySelectorAll('body *:not(svg *)')].filter(it =>
        it.getBoundingClientRect().right > 390.5 || it.scrollWidth > it.clientWidth + 1 && it.clientWidth
    ).map(it => it.outerHTML.slice(0, 100))";
    assert_eq!(page.eval(beyond), serde_json::json!([]));
}

#[test]
#[ignore = "needs chromium"]
fn a_report_is_the_same_page_in_one_file() {
    let mut page = report_of(&[&Run::new()]);
    assert_drawn(&mut page);
    page.shows("#state", "unfinished");
    assert_fits_a_phone(&mut page);
}
