//! Short runs on each GPU backend that is compiled in: `cargo xtask test --gpu`.

use super::{Run, devices, disturb};

fn learns_and_predicts_beside_a_cpu(gpu: &str) {
    let first = format!("{gpu}:0");
    assert!(devices("")["devices"].to_string().contains(&first), "{}", devices(""));
    let (run, both) = (Run::new(), format!("cpu,{gpu}"));
    let summary = run.finish(&format!("--device {both} --min-workers 2 --steps 12 --set warmup=1"));
    assert!(summary["loss"].as_f64() < Some(1.0), "{summary}");
    assert_eq!(summary["reproducible"], false);
    run.event("replicas_checked", |event| {
        event["digest"] == summary["digest"] && event["workers"] == 2
    });

    let report = run.predict(&both);
    assert!(report.contains(&first) && report.contains("of 360 are right"), "{report}");
}

#[cfg(feature = "wgpu")]
mod wgpu {
    #[test]
    fn learns_and_predicts_beside_a_cpu() {
        super::learns_and_predicts_beside_a_cpu("wgpu");
    }

    #[test]
    fn a_join_a_kill_and_a_resume_change_nothing() {
        super::disturb("wgpu", "");
    }

    #[test]
    fn bf16_is_refused() {
        assert_eq!(super::Run::new().start("--device wgpu --precision bf16").status(), Some(2));
    }
}

#[cfg(feature = "cuda")]
mod cuda {
    use super::Run;

    #[test]
    fn learns_and_predicts_beside_a_cpu() {
        super::learns_and_predicts_beside_a_cpu("cuda");
    }

    #[test]
    fn a_join_a_kill_and_a_resume_change_nothing() {
        super::disturb("cuda", "");
    }

    #[test]
    fn a_join_a_kill_and_a_resume_change_nothing_in_bf16() {
        super::disturb("cuda", "--precision bf16");
    }

    #[test]
    fn a_run_takes_the_gpu_by_itself_and_learns_in_bf16_with_weights_in_f32() {
        let run = Run::new();
        let summary = run.finish("--precision bf16 --epochs 6");
        assert!(summary["evaluation"]["accuracy"].as_f64() > Some(0.96), "{summary}");
        let file = std::fs::read(run.0.path().join("model.safetensors")).unwrap();
        let file = String::from_utf8_lossy(&file);
        assert!(file.contains("\"F32\"") && !file.contains("\"BF16\""));
        assert_eq!(run.start("--precision f32 --epochs 7").status(), Some(2));
    }
}
