//! A store on a real S3 server: SeaweedFS, whose program `TEST_WEED` names.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command};
use std::time::Duration;

use flockstep::Event;
use integration_tests::harness::{Cluster, eventually};
use integration_tests::{all, next};
use tempfile::TempDir;

use crate::store_tools::{assert_is_model_of, kept, tool};
use crate::{ANY_PORT, assert_mentions, cluster};

const STORE: &str = "s3://runs/toy/a";
const SERVICES: [&str; 4] = ["master", "volume", "filer", "s3"];
/// An account that may not make buckets.
const ACCOUNTS: &str = r#"{"identities": [{"name": "test", "actions": ["Read", "Write", "List"],
    "credentials": [{"accessKey": "key", "secretKey": "secret"}]}]}"#;

/// A server on loopback with the bucket `runs`. It is killed when dropped.
struct Server {
    child: Child,
    /// Each service's ports for HTTP and for gRPC.
    ports: [[u16; 2]; 4],
    folder: TempDir,
}

/// Ports that are free, and below those that the kernel hands to other tests meanwhile.
fn free_ports() -> [[u16; 2]; 4] {
    let from = fastrand::u16(20_000..30_000);
    let mut free = (from..).filter(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok());
    SERVICES.map(|_| [(); 2].map(|()| free.next().unwrap()))
}

impl Server {
    fn start(weed: &std::ffi::OsStr) -> Self {
        let (folder, ports) = (TempDir::with_prefix("flockstep-s3-").unwrap(), free_ports());
        fs::write(folder.path().join("s3.json"), ACCOUNTS).unwrap();
        let log = File::create(folder.path().join("log")).unwrap();
        let mut command = Command::new(weed);
        command.env_clear().env("HOME", folder.path()).current_dir(&folder).args(
            "server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false \
             -master.peers=none -master.volumeSizeLimitMB=64 -volume.max=100 \
             -volume.minFreeSpace=0 -filer.localSocket=filer.sock \
             -s3 -s3.config=s3.json -s3.localSocket=s3.sock -s3.port.iceberg=0"
                .split(' '),
        );
        for (service, [http, grpc]) in SERVICES.iter().zip(ports) {
            command
                .args([format!("-{service}.port={http}"), format!("-{service}.port.grpc={grpc}")]);
        }
        let child = command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let server = Self { child, ports, folder };
        eventually("the S3 server", || TcpStream::connect(("127.0.0.1", ports[3][0])).ok());
        server.behind_the_scenes("POST", "runs/", "");
        // A new server holds its second write for 15 s, which should not count against a run.
        (0..2).for_each(|_| server.behind_the_scenes("PUT", "runs/warm", "bytes"));
        server
    }

    /// A request to the file system that holds the buckets.
    fn behind_the_scenes(&self, method: &str, path: &str, body: &str) {
        let mut filer = TcpStream::connect(("127.0.0.1", self.ports[2][0])).unwrap();
        filer.set_read_timeout(Some(Duration::from_mins(1))).unwrap();
        let head = format!("{method} /buckets/{path} HTTP/1.0\r\nContent-Length: {}", body.len());
        write!(filer, "{head}\r\n\r\n{body}").unwrap();
        let mut answer = String::new();
        filer.read_to_string(&mut answer).unwrap();
        assert!(answer.starts_with("HTTP/1.0 2"), "{answer}");
    }

    fn variables(&self, secret: &str) -> Vec<(&'static str, String)> {
        variables(self.ports[3][0], secret)
    }
}

fn variables(port: u16, secret: &str) -> Vec<(&'static str, String)> {
    vec![
        ("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{port}")),
        ("NO_PROXY", "*".into()),
        ("AWS_ACCESS_KEY_ID", "key".into()),
        ("AWS_SECRET_ACCESS_KEY", secret.into()),
    ]
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
        // It puts these here whatever it is told.
        for (service, [_, grpc]) in SERVICES.iter().zip(self.ports) {
            let _ = fs::remove_file(format!("/tmp/seaweedfs-{service}-grpc-{grpc}.sock"));
        }
        if std::thread::panicking() {
            let log = fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
            eprintln!(
                "--- the S3 server\n{}",
                &log[log.floor_char_boundary(log.len().saturating_sub(2000))..]
            );
        }
    }
}

fn on(server: &Server) -> Cluster {
    let mut cluster =
        cluster(&format!("--store {STORE} --checkpoint-every 5 --keep-checkpoints 2"));
    cluster.variables = server.variables("secret");
    cluster
}

/// One test, because the server takes seconds to start.
#[test]
#[ignore = "needs SeaweedFS, in TEST_WEED"]
fn a_run_on_s3_saves_resumes_elsewhere_and_serves_the_tools() {
    let weed = std::env::var_os("TEST_WEED").expect("TEST_WEED names SeaweedFS's program");
    let server = Server::start(&weed);

    let mut first = on(&server);
    let gate = first.director.gate(|call| call.computes(12));
    let run = first.run("--workers 2");
    next!(first, Event::CheckpointSaved { step: 10 });
    tool(&mut first, "derive run serve", 0);
    first.kill_all();
    drop((run, gate));
    assert!(!first.path("checkpoints").exists());

    // Another host finds the newest checkpoint damaged, and its worker has no credentials.
    let manifest = "toy/a/step-0000000010.json";
    server.behind_the_scenes("DELETE", &format!("runs/{manifest}"), "");
    server.behind_the_scenes(
        "POST",
        &format!("runs/{manifest}?mv.from=/buckets/runs/toy/a/serve-0000000010.json"),
        "",
    );
    let mut second = on(&server);
    assert_mentions(
        &tool(&mut second, &format!("verify {STORE}"), 1),
        &["damage in step-0000000010"],
    );
    let scheduler = second.scheduler(ANY_PORT, "");
    second.variables.truncate(2);
    second.worker("").exits(0);
    scheduler.exits(0);
    let restored =
        all!(second, Event::CheckpointRestored { step, skipped } => (step, skipped.len()));
    assert_eq!(restored, [(5, 1)]);
    assert_eq!(second.summary().digest, second.reference().train_to(20).digest());
    assert_is_model_of(&second, "run/model.safetensors", 20);

    // Each of the two run directories keeps its own last two.
    assert_eq!(kept(&mut first, STORE), ["full 5", "full 10", "full 15", "full 20"]);
    assert_mentions(&tool(&mut first, "gc run", 2), &["another run has taken over"]);
    tool(&mut first, &format!("export {STORE} --step 15"), 0);
    assert_is_model_of(&first, "model-15.safetensors", 15);
    assert_mentions(&first.run("--workers 2").exits(2), &["after step 10 are not this run's"]);
    second.variables = server.variables("secret");
    assert_mentions(&tool(&mut second, "gc run", 0), &["0 artifacts and 0 unused files"]);

    assert_mentions(&tool(&mut first, "list s3://absent/a", 1), &["s3://absent/a", "NoSuchBucket"]);
    first.variables = server.variables("wrong");
    assert_mentions(&tool(&mut first, "list run", 1), &[STORE, "SignatureDoesNotMatch"]);
}

#[test]
fn a_run_does_not_start_without_credentials_or_on_a_server_that_is_silent() {
    let mut cluster = cluster(&format!("--store {STORE}"));
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    cluster.variables = variables(silent.local_addr().unwrap().port(), "");
    assert_mentions(&cluster.run("").exits(2), &[STORE, "AWS_SECRET_ACCESS_KEY"]);

    cluster
        .variables
        .extend([("AWS_SECRET_ACCESS_KEY", "secret".into()), ("AWS_TIMEOUT", "20ms".into())]);
    assert_mentions(&cluster.run("--checkpoint-timeout 1s").exits(1), &[STORE, "timed out"]);
    assert!(!cluster.path("").exists());
}
