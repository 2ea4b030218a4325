//! The dashboard from another host, over HTTPS: in a browser, and in a real Prometheus.

use std::fs;
use std::process::Command;

use flockstep_testing::Browser;
use integration_tests::harness::{Cluster, Network, Process, Signal, eventually};

use crate::endless;

const DASHBOARD: &str = "10.77.0.1:9400";
const MANUAL: &str = include_str!("../../../../docs/reference/observing.md");

/// A run with TLS on the first host, and its token.
fn serve(network: &Network) -> (Cluster, Process, String) {
    let mut cluster = endless("").undirected();
    cluster.start("credentials keys").exits(0);
    let token = cluster.start("token --credentials keys").exits(0);
    let flags = format!("--workers 1 --credentials keys --dashboard {DASHBOARD}");
    let run = cluster.on(&network.hosts[0]).run(&flags);
    run.says(&format!("the dashboard is at https://{DASHBOARD}/"));
    (cluster, run, token)
}

#[test]
#[ignore = "needs root, iproute2, nftables and chromium"]
fn another_host_opens_the_page_over_https_with_the_token_and_sees_the_end() {
    let network = Network::new(2);
    let (_cluster, run, token) = serve(&network);
    let mut page = network.hosts[1].enter(|| Browser::open(&format!("https://{DASHBOARD}/")));
    page.shows("#login", "This run has a secret");
    page.submit("#token", &token);
    page.shows("#state", "training");
    run.signal(Signal::TERM);
    run.exits(75);
    page.shows("#state", "stopped");
}

#[test]
#[ignore = "needs root, iproute2, nftables, prometheus and promtool"]
fn prometheus_scrapes_another_host_with_the_manuals_settings() {
    let network = Network::new(2);
    let (mut cluster, _run, token) = serve(&network);
    let settings = &MANUAL[MANUAL.find("scrape_configs:").unwrap()..];
    let settings = settings.split("```").next().unwrap();
    let settings = format!("global: {{ scrape_interval: 1s }}\n{settings}");
    fs::write(cluster.home().join("prometheus.yml"), settings).unwrap();
    fs::write(cluster.home().join("token"), token).unwrap();
    let viewer = &network.hosts[1];
    viewer.add_name("head", network.hosts[0].ip);
    // The shell leaves out the toy, which the harness names after it.
    let server = "exec prometheus --config.file prometheus.yml --storage.tsdb.path data \
                  --web.listen-address 127.0.0.1:9090";
    let _prometheus = cluster.on(viewer).through(["sh", "-c", server]).start("");

    for query in [
        "up{job='flockstep'} == 1",
        "flockstep_run_workers == 1",
        "rate(flockstep_scheduler_steps_total[1m]) > 0",
        "histogram_quantile(0.5, flockstep_device_phase_seconds_bucket{worker='0',phase='compute'}) > 0",
    ] {
        let mut promtool = Command::new("promtool");
        promtool.args(["query", "instant", "http://127.0.0.1:9090", query]);
        eventually(query, || {
            let answer = viewer.enter(|| promtool.output()).expect("promtool is on the PATH");
            String::from_utf8_lossy(&answer.stdout).contains("=>").then_some(())
        });
    }
}
