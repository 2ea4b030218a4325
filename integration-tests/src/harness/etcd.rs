//! A real etcd, whose program `TEST_ETCD` names.

use std::fs::{self, File};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command};

use tempfile::TempDir;

use super::eventually;

/// A member that is killed when dropped.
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
    /// Starts a cluster of one on `ip`. It panics without the program.
    pub fn start(ip: IpAddr) -> Self {
        Self::start_with(ip, "http", "")
    }

    /// The same, with the URL's `scheme` and `more` arguments.
    pub fn start_with(ip: IpAddr, scheme: &str, more: &str) -> Self {
        let quick = "--heartbeat-interval 20 --election-timeout 100";
        let [only] = Self::members(ip, scheme, &format!("{quick} {more}"));
        only
    }

    /// Starts the members of one cluster, with `more` arguments.
    pub fn members<const N: usize>(ip: IpAddr, scheme: &str, more: &str) -> [Self; N] {
        let program = std::env::var_os("TEST_ETCD").expect("TEST_ETCD names etcd's program");
        let free = [(); N].map(|()| [(); 2].map(|()| TcpListener::bind((ip, 0)).unwrap()));
        let addresses = free.map(|pair| pair.map(|listener| listener.local_addr().unwrap()));
        let peers = addresses.map(|[_, peer]| format!("{}=http://{peer}", peer.port())).join(",");
        let members = addresses.map(|[client, peer]| {
            let (url, folder) =
                (format!("{scheme}://{client}"), TempDir::with_prefix("flockstep-etcd-").unwrap());
            let arguments = format!(
                "--name {} --data-dir data --unsafe-no-fsync --initial-cluster {peers} \
                 --listen-client-urls {url} --advertise-client-urls {url} \
                 --listen-peer-urls http://{peer} --initial-advertise-peer-urls http://{peer} {more}",
                peer.port()
            );
            let log = File::create(folder.path().join("log")).unwrap();
            let mut command = Command::new(&program);
            command.args(arguments.split_whitespace()).env_clear().current_dir(&folder);
            command.stdout(log.try_clone().unwrap()).stderr(log);
            let mut etcd = Self { url, command, child: None, folder };
            etcd.restart();
            etcd
        });
        for [client, _] in addresses {
            eventually("etcd", || TcpStream::connect(client).ok());
        }
        members
    }

    /// What the `etcdctl` beside its program prints for `arguments`, if that succeeds.
    pub fn control(&self, arguments: &str) -> Option<String> {
        let mut command =
            Command::new(Path::new(self.command.get_program()).with_file_name("etcdctl"));
        command.env_clear().args(["--endpoints", &self.url]).args(arguments.split_whitespace());
        let output = command.output().expect("etcdctl is beside etcd");
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into())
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
