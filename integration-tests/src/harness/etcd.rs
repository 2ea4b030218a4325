//! A real etcd of one member, whose program `TEST_ETCD` names.

use std::fs::{self, File};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::process::{Child, Command};

use tempfile::TempDir;

use super::eventually;

/// A server that is killed when dropped.
#[derive(Debug)]
pub struct Etcd {
    /// What `--etcd` takes.
    pub url: String,
    command: Command,
    child: Option<Child>,
    folder: TempDir,
}

/// A loopback address that no other test has, so that none can take a port of it.
pub fn own_loopback() -> IpAddr {
    [127, fastrand::u8(1..255), fastrand::u8(..), fastrand::u8(1..250)].into()
}

impl Etcd {
    /// Starts one on `ip`. It panics without the program.
    pub fn start(ip: IpAddr) -> Self {
        Self::start_with(ip, "http", "")
    }

    /// The same, with the URL's `scheme` and `more` arguments.
    pub fn start_with(ip: IpAddr, scheme: &str, more: &str) -> Self {
        let program = std::env::var_os("TEST_ETCD").expect("TEST_ETCD names etcd's program");
        let free = [(); 2].map(|()| TcpListener::bind((ip, 0)).unwrap());
        let [client, peer] = free.map(|listener| listener.local_addr().unwrap());
        let (url, folder) =
            (format!("{scheme}://{client}"), TempDir::with_prefix("flockstep-etcd-").unwrap());
        let arguments = format!(
            "--data-dir data --unsafe-no-fsync --heartbeat-interval 20 --election-timeout 100 \
             --listen-client-urls {url} --advertise-client-urls {url} \
             --listen-peer-urls http://{peer} --initial-advertise-peer-urls http://{peer} \
             --initial-cluster default=http://{peer} {more}"
        );
        let log = File::create(folder.path().join("log")).unwrap();
        let mut command = Command::new(program);
        command.args(arguments.split_whitespace()).env_clear().current_dir(&folder);
        command.stdout(log.try_clone().unwrap()).stderr(log);
        let mut etcd = Self { url, command, child: None, folder };
        etcd.restart();
        eventually("etcd", || TcpStream::connect(client).ok());
        etcd
    }

    /// Kills it, and keeps its data.
    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    /// Starts it again, on the same data and ports.
    pub fn restart(&mut self) {
        self.kill();
        self.child = Some(self.command.spawn().expect("TEST_ETCD names a program"));
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
            let lines = Vec::from_iter(log.lines());
            eprintln!("--- etcd\n{}", lines[lines.len().saturating_sub(12)..].join("\n"));
        }
    }
}
