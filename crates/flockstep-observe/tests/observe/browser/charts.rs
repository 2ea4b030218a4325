//! The curves, their axes and their marks.

use std::collections::BTreeSet;

use serde_json::json;

use super::{assert_fits_a_phone, count, report_of};
use crate::{Run, commit, saved, start, steps};

#[test]
#[ignore = "needs chromium"]
fn a_long_run_whose_first_loss_is_merged_away_still_gets_a_log_scale() {
    let run = Run::of((1..=2000).map(|step| commit(step, if step == 1 { 200.0 } else { 1.0 })));
    assert_eq!(count(&mut report_of(&[&run]), "#log[aria-pressed=true]"), 1);
}

#[test]
#[ignore = "needs chromium"]
fn ticks_are_whole_and_differ_at_every_size() {
    let sizes = [
        (1.5e-5, 1e-8),
        (300_000.0, 5000.0),
        (12_345.1, 0.01),
        (-12_345.1, 0.01),
        (1e-300, 1e-301),
        (9.87e40, 1e36),
        (0.0, 0.0),
        (12_345.1, 0.0),
    ];
    let logged = (1..=10).map(|step| {
        let value = |(at, (base, slope))| (format!("m{at}"), json!(base + slope * step as f64));
        let values = serde_json::Map::from_iter(sizes.into_iter().enumerate().map(value));
        json!({"event": "step_logged", "step": step, "values": values})
    });
    let mut page = report_of(&[&Run::of(steps(10).chain(logged))]);
    page.shows("#curves .legend", "training 12,345.2");
    for width in [1280, 390] {
        page.resize(width);
        for (at, (base, slope)) in sizes.into_iter().enumerate() {
            let labels = page.texts(&format!("#curves [data-key=m{at}] .level"));
            assert!(
                labels.len() > 1 && BTreeSet::from_iter(&labels).len() == labels.len(),
                "{labels:?}"
            );
            let is_near = |label: &String| {
                let level: f64 = label.replace(',', "").parse().unwrap();
                slope == 0.0 || (0.0..11.0).contains(&((level - base) / slope))
            };
            assert!(labels.iter().all(is_near), "{labels:?} for {base}");
        }
        let cut = "[...document.querySelectorAll('.chart text')].filter(it => {
            const { x, width } = it.getBBox();
            return x < 0 || x + width > it.ownerSVGElement.clientWidth;
        }).map(it => it.textContent)";
        assert_eq!(page.eval(cut), json!([]));
    }
}

#[test]
#[ignore = "needs chromium"]
fn a_patch_is_listed_and_marked_where_it_took_effect_and_a_tap_shows_the_values() {
    let patch =
        |step| json!({"event": "patched", "step": step, "settings": {"lr": "1"}, "switch": null});
    let mut events = vec![start(0), patch(19), patch(29), patch(99)];
    events.extend((1..=40).map(|step| commit(step, step as f64)).chain([saved(10)]));
    let run = Run::of(events);
    // A later launch has dropped the second.
    *run.mock.patches.lock() = Some(vec![19, 99]);
    let mut page = report_of(&[&run]);
    assert_eq!(page.texts("#events td.number"), ["100", "20"]);
    assert_eq!([count(&mut page, "#loss .patch"), count(&mut page, "#loss .checkpoint")], [1, 1]);

    page.resize(390);
    page.tap("#loss .patch");
    page.shows("#loss .tip", "training 20 step 20 patched");
    page.tap("#name");
    page.waits_for("document.querySelector('#loss .tip').hidden");
}

#[test]
#[ignore = "needs chromium"]
fn several_runs_are_drawn_in_the_same_charts() {
    let logged = |values| json!({"event": "step_logged", "step": 10, "values": values});
    let mut a = Run::of(steps(10).chain([logged(json!({"accuracy": 0.5, "lr": 0.1}))]));
    let mut b = Run::of(steps(20).chain([logged(json!({"grad_norm": 3.0, "lr": 0.2})), saved(20)]));
    (a.source.name, b.source.name) = ("a".into(), "b".into());
    let mut page = report_of(&[&a, &b]);
    let titles = ["Learning rate a 0.1 b 0.2", "Gradient norm b 3", "accuracy a 0.5"];
    assert_eq!(page.texts("#curves h2"), titles);
    for chart in ["#loss", "#throughput", "[data-key=lr]"] {
        assert_eq!(count(&mut page, &format!("{chart} :is(.curve.blue, .curve.amber)")), 2);
    }
    page.shows("#figures", "Step 10of");
    page.tap("#compared button[value='1']");
    page.shows("#figures", "Step 20of");
    assert_fits_a_phone(&mut page);
}
