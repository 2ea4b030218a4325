//! A short run of a CPU and a wgpu worker: `cargo xtask test --gpu`.

use super::{Run, devices};

#[test]
fn a_cpu_and_a_wgpu_worker_learn_together_and_predict_together() {
    assert!(devices("")["devices"].to_string().contains("wgpu:0"), "{}", devices(""));
    let run = Run::new();
    let summary = run.finish("--device cpu,wgpu --min-workers 2 --steps 12 --set warmup=1");
    assert!(summary["loss"].as_f64() < Some(1.0), "{summary}");
    assert_eq!(summary["reproducible"], false);
    run.event("replicas_checked", |event| {
        event["digest"] == summary["digest"] && event["workers"] == 2
    });

    let report = run.predict("cpu,wgpu");
    assert!(report.contains("wgpu:0") && report.contains("of 360 are right"), "{report}");
}
