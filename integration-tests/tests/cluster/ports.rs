//! What every port of a live run does with those who do not belong, and where the secret goes.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::path::Path;
use std::time::{Duration, Instant};

use flockstep::Event;
use flockstep_security::limits::{AUTHENTICATE_WITHIN, MAX_STRANGERS};
use flockstep_security::{Credentials, Handshake, HandshakeError, Protocol, Secret, Security};
use integration_tests::harness::{Capture, Cluster, Network, Process, eventually};
use integration_tests::{all, next};

use crate::hosts::{SCHEDULER, SECURE, form, hand_out_credentials};
use crate::{assert_mentions, cluster, endless};

const CONTROL: Protocol = Protocol::new("control", concat!("1/", env!("CARGO_PKG_VERSION")));
const DATA: Protocol = Protocol::new("data", "1");
const COORDINATOR: &str = "10.77.0.1:7070";

/// A scheduler and a coordinator on host 0, and workers on hosts 1 and 2. Host 3 has nothing.
struct Live {
    scheduler: Process,
    _others: Vec<Process>,
    cluster: Cluster,
    credentials: Credentials,
    ports: Vec<(SocketAddr, Protocol)>,
    network: Network,
}

impl Live {
    fn start() -> Self {
        let network = Network::new(4);
        let mut cluster = endless("").undirected();
        let credentials = hand_out_credentials(&mut cluster, &network);
        let coordinator = format!("coordinator --listen {COORDINATOR} {SECURE}");
        let coordinator = cluster.on(&network.hosts[0]).start(&coordinator);
        let (scheduler, mut others) = form(&mut cluster, &network.hosts[..3], "");
        others.push(coordinator);
        eventually("the coordinator", || (network.hosts[0].listeners().len() > 1).then_some(()));
        let ports = network.hosts.iter().flat_map(|host| host.listeners());
        let protocol =
            |port: SocketAddr| if port.ip() == network.hosts[0].ip { CONTROL } else { DATA };
        let ports = Vec::from_iter(ports.map(|port| (port, protocol(port))));
        assert_eq!(ports.len(), 4, "{ports:?}");
        Self { scheduler, _others: others, cluster, credentials, ports, network }
    }

    fn connect(&self, port: SocketAddr, count: usize) -> Vec<TcpStream> {
        let connect = |_| {
            let stream = TcpStream::connect(port).unwrap();
            stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
            stream
        };
        self.network.hosts[3].enter(|| (0..count).map(connect).collect())
    }

    fn shake_hands(
        &self,
        (port, protocol): (SocketAddr, Protocol),
        security: &Security,
    ) -> Result<bool, HandshakeError> {
        Handshake::dial(security, protocol).advance(&mut self.connect(port, 1)[0])
    }

    fn assert_unharmed(mut self, workers: usize) {
        self.cluster.journal.advance(2);
        assert_eq!(all!(self.cluster, Event::WorkerLeft { reason, .. } => reason), [""; 0]);
        assert_eq!(self.cluster.journal.members().len(), workers);
        self.cluster.stop_and_verify(self.scheduler);
    }
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn a_wrong_or_missing_secret_or_certificate_is_refused_on_every_port() {
    let mut live = Live::start();
    let (home, ours) = (live.cluster.home().to_owned(), live.credentials.clone());
    let theirs = Credentials::generate(&home.join("other"), &[], 1).unwrap();
    let both = [&ours.ca, &theirs.ca].map(|path| fs::read(path).unwrap()).concat();
    fs::write(home.join("both.pem"), both).unwrap();
    let mixed = |secret: &Credentials, ca: &Path, own: &Credentials| {
        let mut files = own.clone();
        (files.secret, files.ca) = (secret.secret.clone(), ca.into());
        files.load().unwrap()
    };
    let foreign = "--secret-file credentials/secret --tls-dir other";
    let outsiders = [
        (Security::default(), "--insecure".into(), "requires the run's secret"),
        (
            ours.load().unwrap().without_tls(),
            "--secret-file credentials/secret".into(),
            "requires TLS",
        ),
        (
            mixed(&theirs, &ours.ca, &ours),
            format!("{SECURE} --secret-file other/secret"),
            "another secret",
        ),
        (mixed(&ours, &theirs.ca, &theirs), foreign.into(), "its certificate is refused"),
        (
            mixed(&ours, &home.join("both.pem"), &theirs),
            format!("{foreign} --tls-ca both.pem"),
            "refuses this program's certificate",
        ),
    ];
    for (security, flags, cause) in outsiders {
        for &port in &live.ports {
            assert_mentions(&live.shake_hands(port, &security).unwrap_err().to_string(), &[cause]);
        }
        let commands = [
            format!("worker --join {SCHEDULER}"),
            format!("patch {SCHEDULER} lr=1"),
            format!("checkpoint save {SCHEDULER}"),
            format!("status {COORDINATOR}"),
        ];
        let outsider = &live.network.hosts[3];
        let start = |command| live.cluster.on(outsider).start(&format!("{command} {flags}"));
        for process in commands.map(start) {
            assert_mentions(&process.exits(2), &[cause]);
        }
    }

    let security = ours.load().unwrap();
    for &(port, protocol) in &live.ports {
        assert!(live.shake_hands((port, protocol), &security).unwrap());
        let older = Protocol::new(if protocol == DATA { "data" } else { "control" }, "0");
        let error = live.shake_hands((port, older), &security).unwrap_err();
        assert_mentions(&error.to_string(), &["protocol version 1", "this program has 0"]);
    }
    let status = format!("status {SCHEDULER} {SECURE}");
    live.cluster.apart(&live.network.hosts[3]).start(&status).exits(0);
    live.assert_unharmed(2);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn idle_connections_and_random_bytes_at_every_port_keep_no_worker_out() {
    const IDLE: usize = 500;
    let mut live = Live::start();
    let is_closed = |mut stream: &TcpStream| {
        let outcome = stream.read_to_end(&mut Vec::new());
        !outcome.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    };
    let mut random = fastrand::Rng::with_seed(0);
    for &(port, _) in &live.ports {
        let starts = [&b""[..], b"FLOCKSTP", b"\x16\x03\x01", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"];
        for (mut stream, start) in live.connect(port, 40).into_iter().zip(starts.repeat(10)) {
            let mut bytes = vec![0; 1 << random.u8(..17)];
            random.fill(&mut bytes);
            let _ = stream.write_all(&[start, &bytes].concat());
            let _ = stream.shutdown(Shutdown::Write);
            assert!(is_closed(&stream));
        }
    }

    let mut limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    limit.current = limit.maximum;
    rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
    // The deadline closes them too, so only a crowd that is cut down before it shows the cap.
    let crowd = |&(port, _): &(SocketAddr, Protocol)| {
        eventually("the cap to close the oldest strangers", || {
            let (began, streams) = (Instant::now(), live.connect(port, IDLE));
            assert!(streams[..IDLE - MAX_STRANGERS].iter().all(is_closed));
            (began.elapsed() < AUTHENTICATE_WITHIN).then_some(streams)
        })
    };
    let _idle = Vec::from_iter(live.ports.iter().map(crowd));
    let _joiner = live.cluster.apart(&live.network.hosts[3]).worker(SECURE);
    let status = format!("status {COORDINATOR} {SECURE}");
    live.cluster.apart(&live.network.hosts[3]).start(&status).exits(0);
    next!(live.cluster, Event::StepCommitted { workers: 3, .. });
    live.assert_unharmed(3);
}

#[test]
#[ignore = "needs root, iproute2 and nftables"]
fn the_secret_is_in_no_file_argument_or_packet() {
    for tls in ["", "--tls-dir credentials"] {
        let network = Network::new(2);
        let mut cluster = cluster("--steps 4 --checkpoint-every 2");
        let files = hand_out_credentials(&mut cluster, &network);
        let secret = Secret::from_file(&files.secret).unwrap().expose().to_owned();
        fs::remove_file(&files.secret).unwrap();
        let variables = [("FLOCKSTEP_SECRET", secret.clone()), ("RUST_LOG", "trace".into())];
        cluster.variables.extend(variables);

        let capture = Capture::start(&network.hosts[0]);
        let gate = cluster.director.gate(|call| call.computes(3));
        let run = format!("--listen {SCHEDULER} --workers 1 --min-workers 2 {tls}");
        let run = cluster.on(&network.hosts[0]).run(&run);
        let worker = cluster.on(&network.hosts[1]).worker(tls);
        gate.reached();
        let status = format!("status {SCHEDULER} --json {tls}");
        cluster.on(&network.hosts[1]).start(&status).exits(0);
        let arguments = |pid| fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap();
        let arguments: String = cluster.pids().into_iter().map(arguments).collect();
        gate.open();
        run.exits(0);
        worker.exits(0);

        let (written, packets) = (text_under(cluster.home()), capture.text());
        assert_mentions(&arguments, &["run\0", "scheduler\0", "worker\0"]);
        assert!(written.contains("TRACE") && written.contains("micro-batches"));
        assert!(packets.contains("flockstep"));
        assert_eq!(packets.contains("micro-batches"), tls.is_empty(), "the settings in clear");
        assert_eq!([arguments, written, packets].map(|text| text.contains(&secret)), [false; 3]);
    }
}

/// All files in a folder, one after another.
fn text_under(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| text_under(&entry.unwrap().path())).collect(),
        Err(_) => String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into(),
    }
}
