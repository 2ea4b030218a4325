//! Hosts as network namespaces, each joined by a veth pair to a bridge in one more namespace.
//!
//! Invariants:
//! - Nothing is added to this machine's own network, and no packet can leave the hosts.
//! - The namespaces and their processes go when the [`Network`] is dropped. Those of a test that was killed go when the
//!   next network is made.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;

use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tempfile::TempDir;

use super::{Cluster, eventually};

const PREFIX: &str = "flockstep-test";
const NAMESPACES: &str = "/run/netns";
/// Drops on arrival, so that a sender notices nothing.
const FIREWALL: &str = "add table ip test; add set ip test cut { type ipv4_addr; }; \
    add chain ip test in { type filter hook input priority 0; }; \
    add rule ip test in ip saddr @cut drop";
/// Takes a host's name, its files and its disk, and then becomes the command that follows.
const BOOT: &str = r#"hostname "$1" && mount --bind "$2/hosts" /etc/hosts &&
    mount --bind "$2/boot_id" /proc/sys/kernel/random/boot_id && mount --bind "$3" "$PWD" &&
    cd "$PWD" && shift 3 && exec "$@""#;

/// Hosts that all reach each other until a link is cut. Make it before the [`Cluster`] that uses
/// it, so that it is dropped last.
#[derive(Debug)]
pub struct Network {
    /// `host-0` has the address 10.77.0.1, and so on.
    pub hosts: Vec<Host>,
    _switch: Namespace,
}

/// One host. Its own name resolves to 127.0.1.1 on it, as Debian has it, and the others' to their
/// addresses. It has a boot id of its own, so its processes take the others' for another kernel's.
#[derive(Debug)]
pub struct Host {
    /// Its host name.
    pub name: String,
    /// The address of its `eth0`.
    pub ip: IpAddr,
    namespace: Namespace,
    files: TempDir,
}

#[derive(Debug)]
struct Namespace(String);

impl Network {
    /// It panics without the privilege or the tools.
    pub fn new(hosts: u8) -> Self {
        remove_orphans();
        let switch = Namespace::new().and_then(|it| it.run("nft", FIREWALL).map(|()| it));
        Self::wire(switch.expect("making hosts needs root, iproute2 and nftables"), hosts).unwrap()
    }

    fn wire(switch: Namespace, count: u8) -> Result<Self, String> {
        switch.run("ip", "link add name bridge0 up type bridge")?;
        let ip = |index: u8| IpAddr::from([10, 77, 0, index + 1]);
        let mut hosts = Vec::new();
        for index in 0..count {
            let (namespace, files) =
                (Namespace::new()?, TempDir::with_prefix("flockstep-").unwrap());
            let far = format!("type veth peer name eth0 netns {}", namespace.0);
            switch.run("ip", &format!("link add name port{index} up master bridge0 {far}"))?;
            namespace.run("ip", &format!("address add {}/24 dev eth0", ip(index)))?;
            namespace.run("ip", "link set eth0 up")?;
            namespace.run("ip", "link set lo up")?;
            namespace.run("nft", FIREWALL)?;
            let names = (0..count).map(|of| {
                format!("{} host-{of}\n", if of == index { [127, 0, 1, 1].into() } else { ip(of) })
            });
            let names = names.fold("127.0.0.1 localhost\n".to_owned(), |all, one| all + &one);
            fs::write(files.path().join("hosts"), names).unwrap();
            let boot_id = format!("00000000-0000-4000-8000-{:012x}\n", fastrand::u64(..1 << 48));
            fs::write(files.path().join("boot_id"), boot_id).unwrap();
            fs::create_dir(files.path().join("disk")).unwrap();
            hosts.push(Host { name: format!("host-{index}"), ip: ip(index), namespace, files });
        }
        Ok(Self { hosts, _switch: switch })
    }

    /// Loses every packet between two hosts, silently.
    pub fn cut(&self, one: usize, other: usize) {
        for (at, from) in [(one, other), (other, one)] {
            let rule = format!("add element ip test cut {{ {} }}", self.hosts[from].ip);
            self.hosts[at].namespace.run("nft", &rule).unwrap();
        }
    }

    /// Cuts a host off from all others.
    pub fn isolate(&self, host: usize) {
        (0..self.hosts.len())
            .filter(|&other| other != host)
            .for_each(|other| self.cut(host, other));
    }

    /// Ends a host as a power cut would: its connections go silent, and are never closed.
    pub fn lose(&self, host: usize) {
        self.isolate(host);
        self.hosts[host].namespace.kill_all();
    }

    /// Mends every cut.
    pub fn heal(&self) {
        for host in &self.hosts {
            host.namespace.run("nft", "flush set ip test cut").unwrap();
        }
    }
}

impl Host {
    /// What a process that was started [`apart`](Cluster::apart) has as the cluster's folder.
    pub fn disk(&self) -> PathBuf {
        self.files.path().join("disk")
    }

    /// Runs `work` on a thread of this host. Sockets that it opens stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(Path::new(NAMESPACES).join(&self.namespace.0)).unwrap();
        let enter = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        let outcome = thread::scope(|scope| scope.spawn(enter).join());
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Signals all of its processes.
    pub fn signal(&self, signal: Signal) {
        self.namespace.signal(signal);
    }

    /// Its live processes.
    pub fn pids(&self) -> Vec<u32> {
        self.namespace.pids()
    }

    /// Every IPv4 address on which something listens there for TCP from other hosts.
    pub fn listeners(&self) -> Vec<SocketAddr> {
        let table = self.enter(|| fs::read_to_string("/proc/thread-self/net/tcp").unwrap());
        let parse = |line: &str| {
            let [_, local, _, "0A", ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
                return None;
            };
            let (ip, port) = local.split_once(':')?;
            let ip = Ipv4Addr::from(u32::from_str_radix(ip, 16).ok()?.to_ne_bytes());
            Some(SocketAddr::from((ip, u16::from_str_radix(port, 16).ok()?)))
        };
        table.lines().filter_map(parse).filter(|it| !it.ip().is_loopback()).collect()
    }

    /// Has `name` resolve to `ip` on this host.
    pub fn add_name(&self, name: &str, ip: IpAddr) {
        let mut names = File::options().append(true).open(self.files.path().join("hosts")).unwrap();
        writeln!(names, "{ip} {name}").unwrap();
    }

    /// The words that start a command on this host, with `disk` in place of its working directory.
    pub fn boot(&self, disk: &Path) -> Vec<OsString> {
        let (namespace, name) = (self.namespace.0.as_str(), self.name.as_str());
        let words =
            ["ip", "netns", "exec", namespace, "unshare", "--uts", "sh", "-c", BOOT, "sh", name];
        let paths = [self.files.path(), disk];
        words.map(OsString::from).into_iter().chain(paths.map(OsString::from)).collect()
    }
}

impl Cluster {
    /// Has the next process start on `host`, with the cluster's folder as a shared disk.
    pub fn on(&mut self, host: &Host) -> &mut Self {
        let boot = host.boot(self.home());
        self.through(boot)
    }

    /// Has the next process start on `host`, where the cluster's folder is that host's own
    /// [disk](Host::disk). It cannot reach the director from there.
    pub fn apart(&mut self, host: &Host) -> &mut Self {
        self.through(host.boot(&host.disk()))
    }
}

impl Namespace {
    fn new() -> Result<Self, String> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        let name = format!("{PREFIX}-{}-{number}", std::process::id());
        ip(&format!("netns add {name}")).map(|_| Self(name))
    }

    fn run(&self, program: &str, arguments: &str) -> Result<(), String> {
        ip(&format!("netns exec {} {program} {arguments}", self.0)).map(drop)
    }

    fn pids(&self) -> Vec<u32> {
        let listed = ip(&format!("netns pids {}", self.0)).unwrap_or_default();
        listed.lines().filter_map(|pid| pid.parse().ok()).collect()
    }

    /// Says whether there was any process to signal.
    fn signal(&self, signal: Signal) -> bool {
        let pids = self.pids();
        // Children come first, as the kernel wakes a stopped process whose parent has died.
        for pid in pids.iter().rev().filter_map(|&pid| Pid::from_raw(pid as i32)) {
            // It may have ended by itself.
            let _ = kill_process(pid, signal);
        }
        !pids.is_empty()
    }

    /// None of its processes sees another die.
    fn kill_all(&self) {
        eventually("a host's processes to die", || {
            self.signal(Signal::STOP);
            (!self.signal(Signal::KILL)).then_some(())
        });
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        self.kill_all();
        let _ = ip(&format!("netns delete {}", self.0));
    }
}

fn ip(arguments: &str) -> Result<String, String> {
    let cause = match Command::new("ip").args(arguments.split_whitespace()).output() {
        Ok(output) if output.status.success() => {
            return Ok(String::from_utf8_lossy(&output.stdout).into());
        }
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        Err(error) => error.to_string(),
    };
    Err(format!("`ip {arguments}`: {cause}"))
}

fn remove_orphans() {
    for name in fs::read_dir(NAMESPACES).into_iter().flatten().flatten() {
        let name = name.file_name().to_string_lossy().into_owned();
        let owner = name.strip_prefix(PREFIX).and_then(|rest| rest.split('-').nth(1));
        if owner.is_some_and(|pid| !Path::new("/proc").join(pid).exists()) {
            drop(Namespace(name));
        }
    }
}
