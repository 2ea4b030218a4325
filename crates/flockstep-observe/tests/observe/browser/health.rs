//! Is the run healthy, why not, and which checkpoint is the one to take?

use flockstep_observe::Stored;
use serde_json::{Value, json};

use super::{assert_fits_a_phone, count, report_of};
use crate::{Run, commit, joined, left, saved, scheduler_started, start, steps, stopped};

const ERROR: &str = "RuntimeError: mat1 and mat2 shapes cannot be multiplied (8x2 and 3x4)";

fn traceback() -> String {
    let frame = "  File \"/a/long/path/to/site-packages/torch/nn/modules/module.py\", line 9, in f\n    g()\n";
    let frames = frame.repeat(30);
    format!("Python raised an exception\nTraceback (most recent call last):\n{frames}{ERROR}")
}

fn evaluated(step: u64, loss: &str) -> Value {
    match loss.parse::<f64>().unwrap() {
        loss if loss.is_finite() => {
            json!({"event": "evaluated", "step": step, "metrics": {"loss": loss}})
        }
        _ => {
            json!({"event": "evaluated", "step": step, "metrics": {}, "not_finite": {"loss": loss}})
        }
    }
}

#[test]
#[ignore = "needs chromium"]
fn a_failure_has_its_error_first_and_the_curve_that_led_up_to_it() {
    let cause = format!("worker 0 failed: {}\nA second line", traceback());
    let mut events = vec![joined(0), start(0)];
    events.extend((1..=30).map(|step| commit(step, step as f64)));
    let went_back = json!({"event": "went_back", "step": 30, "reason": "every holder is gone"});
    events.extend([left(0, &traceback()), went_back, start(0), commit(1, 1.0)]);
    events.push(json!({"event": "run_failed", "cause": cause}));
    let mut page = report_of(&[&Run::of(events)]);

    assert_eq!(page.texts("#banner b"), [ERROR]);
    page.shows("#banner", "A second line worker 0 failed The run failed after step 30");
    page.shows("#banner", "It has no checkpoint.");
    assert_eq!(page.eval("document.querySelector('#banner pre').innerText"), cause);
    page.shows("#workers", ERROR);
    page.shows("#events", &format!("30 worker 0 left: {ERROR}"));
    page.shows("#figures", "Step 30of 400 Loss 30 ");
    let lost = page.eval("document.querySelector('#loss .curve.lost').getAttribute('d')");
    assert_eq!(lost.as_str().unwrap().split('L').count(), 29);
    assert_fits_a_phone(&mut page);
}

#[test]
#[ignore = "needs chromium"]
fn the_checkpoints_are_those_that_exist_with_the_best_and_the_pinned_marked() {
    let run = Run::of(steps(50).chain([10, 20, 30, 40, 50].map(saved)));
    let stored = |step| Stored { step, bytes: 2048, ..Stored::default() };
    *run.mock.checkpoints.lock() = Some(vec![
        Stored { pinned: true, ..stored(10) },
        Stored { best: true, score: Some(("f1".into(), 0.5)), ..stored(30) },
        Stored { damage: Some("a chunk is missing".into()), ..stored(50) },
    ]);
    let mut page = report_of(&[&run]);
    assert_eq!(page.texts("#checkpoints td:first-child"), ["50", "30", "10"]);
    assert_eq!(page.texts("#checkpoints .pill"), ["damaged", "saved", "best", "saved", "pinned"]);
    page.shows("#checkpoints", "f1 0.5 · 2 KiB");
    page.shows("#take", "Take step 30, the best: flockstep checkpoint export RUN --step 30");
    assert_eq!(count(&mut page, "#loss .checkpoint"), 2);
    assert_fits_a_phone(&mut page);

    *run.mock.checkpoints.lock() = None;
    let mut page = report_of(&[&run]);
    page.shows("#take", "The store cannot be read (no route)");
    assert_eq!(count(&mut page, "#checkpoints .pill"), 5);
}

#[test]
#[ignore = "needs chromium"]
fn an_evaluation_that_is_not_finite_is_a_fault_and_its_checkpoint_is_not_the_one_to_take() {
    let after = [evaluated(10, "0.5"), saved(10), saved(20), evaluated(20, "NaN"), saved(30)];
    let mut page = report_of(&[&Run::of(steps(30).chain(after).chain([stopped(30)]))]);
    page.shows("#loss-legend", "evaluation NaN");
    page.shows("#banner", "The evaluation's loss is NaN, since step 20.");
    page.shows("#banner", "Take the checkpoint of step 10, the newest sound one.");
    page.shows("#figures", "Faults 1");
    assert_eq!(page.texts("#checkpoints .pill"), ["doubted", "doubted", "saved"]);
    assert_eq!(page.texts("#loss .alarm"), ["NaN"]);
}

#[test]
#[ignore = "needs chromium"]
fn after_an_eviction_and_a_rewind_the_page_has_the_history_that_holds() {
    let mut events = vec![scheduler_started(), joined(0), joined(1)];
    events.extend(steps(10).chain([saved(10)]).chain((11..=40).map(|step| commit(step, 900.0))));
    events.extend([
        saved(40),
        json!({"event": "audit_failed", "step": 41, "workers": [0, 1]}),
        json!({"event": "patched", "step": 12, "settings": {"went-back": "1.9"}, "switch": null}),
        json!({"event": "device_evicted", "step": 41, "worker": 1, "device": "b cuda:1", "sound_until": 12}),
        left(1, "it was sent away"),
        json!({"event": "went_back", "step": 40, "reason": "of that"}),
    ]);
    let run = Run::of(events.clone());
    *run.mock.checkpoints.lock() =
        Some([10, 40].map(|step| Stored { step, ..Stored::default() }).into());
    assert_eq!(report_of(&[&run]).texts("#checkpoints .pill"), ["doubted", "saved"]);

    events.push(start(10));
    let mut page = report_of(&[&Run::of(events.clone())]);
    assert_eq!(page.texts("#workers .pill"), ["evicted", "joining"]);
    assert_eq!(page.texts("#checkpoints .pill"), ["saved"]);
    page.shows("#setup", "Kept out b cuda:1");
    page.shows("#figures", "Step 10of 400 Loss 1 ");
    assert_eq!(count(&mut page, "#loss .curve"), 1);

    events.extend((11..=20).map(|step| commit(step, 900.0)).chain([saved(20), stopped(20)]));
    events.extend([
        json!({"event": "rewound", "from": 20, "to": 10, "skip": [11, 15], "kept": [20]}),
        scheduler_started(),
        start(10),
        commit(11, 2.0),
        json!({"event": "store_away", "cause": "no route", "step": 11, "path": "/disk/a"}),
    ]);
    let run = Run::of(events);
    let abandoned = |number, pinned| {
        let abandoned = Some(format!("abandoned-20-{number}"));
        Stored { step: 20, bytes: 2048, abandoned, pinned, ..Stored::default() }
    };
    let sound = Stored { step: 10, ..Stored::default() };
    *run.mock.checkpoints.lock() = Some(vec![sound, abandoned(1, false), abandoned(2, true)]);
    let mut page = report_of(&[&run]);
    let states = ["local", "saved", "abandoned", "pinned", "abandoned"];
    assert_eq!(page.texts("#checkpoints .pill"), states);
    page.shows("#checkpoints", "abandoned-20-2 · 2 KiB");
    page.shows("#banner", "The checkpoint of step 11 is in /disk/a");
    assert_eq!(page.texts("#loss .level"), ["1", "1.5", "2"]);
}

#[test]
#[ignore = "needs chromium"]
fn every_label_of_a_state_has_a_contrast_of_4_5_to_1_in_both_themes() {
    let mut page = report_of(&[&Run::new()]);
    let least = "{
        const canvas = document.createElement('canvas').getContext('2d');
        const light = (...layers) => {
            for (canvas.fillStyle of layers) canvas.fillRect(0, 0, 1, 1);
            const linear = it => (it /= 255) <= 0.04045 ? it / 12.92 : ((it + 0.055) / 1.055) ** 2.4;
            const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(linear);
            return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
        };
        Math.min(...['training', ...Object.values(TONES).flat()].map(state => {
            const style = getComputedStyle(byId('state').appendChild(pill(state)));
            const ground = light(getComputedStyle(document.body).backgroundColor, style.backgroundColor);
            return Math.max(ground / light(style.color), light(style.color) / ground);
        }))
    }";
    for theme in ["light", "dark"] {
        page.eval(&format!("document.documentElement.style.colorScheme = '{theme}'"));
        let contrast = page.eval(least).as_f64().unwrap();
        assert!(contrast >= 4.5, "{contrast} in {theme}");
    }
}

#[test]
#[ignore = "needs chromium"]
fn an_audit_with_no_verdict_puts_in_doubt_what_the_advised_rewind_would_undo() {
    let run = Run::of(steps(20).chain([
        saved(10),
        json!({"event": "audit_failed", "step": 21, "workers": [0, 1]}),
        saved(20),
        json!({"event": "audit_undecided", "step": 21, "workers": [0, 1], "sound_until": 10}),
        json!({"event": "run_failed", "cause": "refused"}),
    ]));
    let mut page = report_of(&[&run]);
    page.shows(
        "#banner",
        "step 10, the newest sound one. The last is of step 20: an audit has failed",
    );
}

#[test]
#[ignore = "needs chromium"]
fn a_run_that_is_rewound_to_before_its_checkpoints_says_that_it_starts_again() {
    let audited = |step| json!({"event": "audited", "step": step, "worker": 0, "by": 1});
    let mut late = commit(31, 1.0);
    late["epoch"] = 1.into();
    let mut page = report_of(&[&Run::of([joined(0)].into_iter().chain(steps(30)).chain([
        audited(1),
        audited(31),
        late,
        json!({"event": "rewound", "from": 31, "to": 25, "skip": null, "kept": []}),
        json!({"event": "run_stopped", "step": 25, "checkpoint": null}),
    ]))]);
    page.shows("#banner", "The same command starts the run again from step 0.");
    page.shows("#about", "epoch 1");
    page.shows("#setup", "1 good, the last of step 1");
    assert!(!page.texts("#workers")[0].contains("step 31"));
}
