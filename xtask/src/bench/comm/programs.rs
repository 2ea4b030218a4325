//! Sets up and launches each library's ranks. All traffic stays on loopback.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::{peers, shell};

const MPI_PACKAGES: [&str; 2] = ["openmpi-bin", "libopenmpi-dev"];
const PRELOAD: &str = "comm_sockets.so";
const CREDENTIALS: &str = "credentials";

/// With the transport, where there is a choice. Gloo has only TCP, and ours has `tls` too.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Library {
    Ours(&'static str),
    OpenMpi(&'static str, Sockets),
    Gloo(Sockets),
}

/// The options of a peer's TCP sockets.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Sockets {
    Own,
    /// Those that ours have on loopback.
    AsOurs,
}

impl Library {
    pub(super) fn transport(self) -> &'static str {
        match self {
            Self::Ours(transport) | Self::OpenMpi(transport, _) => transport,
            Self::Gloo(_) => "tcp",
        }
    }

    pub(super) fn is_gloo(self) -> bool {
        matches!(self, Self::Gloo(_))
    }
}

pub(super) struct Programs {
    folder: PathBuf,
    python: PathBuf,
}

impl Programs {
    pub(super) fn set_up(libraries: impl Iterator<Item = Library> + Clone) -> Result<Self> {
        let mut programs =
            Self { folder: shell::target_dir().join("bench-comm"), python: PathBuf::new() };
        fs::create_dir_all(&programs.folder)?;
        let ours = ["build", "--release", "-p", "flockstep-comm", "--example", "bench"];
        shell::run(shell::cargo().args(ours))?;
        let credentials = programs.folder.join(CREDENTIALS);
        let _ = fs::remove_dir_all(&credentials);
        shell::run(our_program().arg("credentials").arg(credentials))?;
        let mut compile = Command::new("cc");
        compile.args(["-O2", "-shared", "-fPIC", "-o"]).arg(programs.folder.join(PRELOAD));
        shell::run(compile.arg(peers::script("comm_sockets.c")))?;
        if libraries.clone().any(Library::is_gloo) {
            programs.python = peers::bin()?.join("python");
        }
        if libraries.into_iter().any(|library| matches!(library, Library::OpenMpi(..))) {
            install_open_mpi()?;
            let mut compile = Command::new("mpicc");
            compile.args(["-O3", "-o"]).arg(programs.folder.join("comm_mpi"));
            shell::run(compile.arg(peers::script("comm_mpi.c")))?;
        }
        Ok(programs)
    }

    /// Runs `cases`, and returns each figure of the slowest rank, in seconds.
    pub(super) fn run(
        &self,
        library: Library,
        ranks: usize,
        cases: &[&str],
    ) -> Result<BTreeMap<String, f64>> {
        let output = match library {
            Library::Ours("tls") => {
                ours(&format!("tls:{}", self.folder.join(CREDENTIALS).display()), ranks, cases)?
            }
            Library::Ours(transport) => ours(transport, ranks, cases)?,
            Library::OpenMpi(transport, sockets) => {
                self.open_mpi(transport, sockets, ranks, cases)?
            }
            Library::Gloo(sockets) => self.gloo(sockets, ranks, cases)?,
        };
        let mut figures = BTreeMap::new();
        for line in output.lines() {
            let parsed = line.split_once(' ').and_then(|(name, it)| Some((name, it.parse().ok()?)));
            let (name, seconds) =
                parsed.with_context(|| format!("{library:?} printed {line:?}"))?;
            let slowest = figures.entry(name.to_owned()).or_insert(seconds);
            *slowest = f64::max(*slowest, seconds);
        }
        Ok(figures)
    }

    /// A command whose processes have such `sockets`.
    fn command(&self, program: impl AsRef<OsStr>, sockets: Sockets) -> Command {
        let mut command = Command::new(program);
        if sockets == Sockets::AsOurs {
            command.env("LD_PRELOAD", self.folder.join(PRELOAD));
        }
        command
    }

    fn gloo(&self, sockets: Sockets, ranks: usize, cases: &[&str]) -> Result<String> {
        let store = self.folder.join(format!("gloo-{}", std::process::id()));
        fs::write(&store, "")?;
        let mut group = Ranks::spawn(ranks, |rank| {
            let mut command = self.command(&self.python, sockets);
            command.arg(peers::script("comm_gloo.py")).arg(&store);
            command.args([ranks, rank].map(|number| number.to_string())).args(cases);
            command.env("GLOO_SOCKET_IFNAME", "lo").env("OMP_NUM_THREADS", "1");
            command
        })?;
        group.finish()
    }

    fn open_mpi(
        &self,
        transport: &str,
        sockets: Sockets,
        ranks: usize,
        cases: &[&str],
    ) -> Result<String> {
        let mut command = self.command("mpirun", sockets);
        command.args(["--allow-run-as-root", "--host", &format!("localhost:{ranks}")]);
        // With a core each its ranks are bound and poll. With fewer they must yield.
        let crowded = ranks > std::thread::available_parallelism()?.get();
        command.args(["--bind-to", if crowded { "none" } else { "core:overload-allowed" }]);
        for (name, value) in [
            ("pml", "ob1"),
            ("btl", if transport == "shm" { "self,vader" } else { "self,tcp" }),
            ("btl_tcp_if_include", "lo"),
            ("oob_tcp_if_include", "lo"),
            ("mpi_yield_when_idle", if crowded { "1" } else { "0" }),
        ] {
            command.args(["--mca", name, value]);
        }
        command.args(["-n", &ranks.to_string()]).arg(self.folder.join("comm_mpi"));
        shell::output(command.args(cases).stdin(Stdio::null()))
    }
}

fn our_program() -> Command {
    Command::new(shell::target_dir().join("release/examples/bench"))
}

fn ours(transport: &str, ranks: usize, cases: &[&str]) -> Result<String> {
    let mut group = Ranks::spawn(ranks, |rank| {
        let mut command = our_program();
        command.args([transport, &rank.to_string()]).args(cases);
        command
    })?;
    let mut addresses = String::new();
    for child in &mut group.0 {
        // A rank prints nothing more until it is answered, so no later line is lost here.
        BufReader::new(child.stdout.as_mut().context("no pipe")?).read_line(&mut addresses)?;
    }
    for child in &mut group.0 {
        writeln!(child.stdin.as_mut().context("no pipe")?, "{}", addresses.replace('\n', " "))?;
    }
    group.finish()
}

/// Installs Open MPI if it is missing and this user may.
fn install_open_mpi() -> Result<()> {
    let works = |program, args: &[&str]| {
        Command::new(program).args(args).output().is_ok_and(|output| output.status.success())
    };
    // Debian's `mpicc` comes with `mpirun`, but the header is in another package.
    let find_header = ["-fsyntax-only", "-include", "mpi.h", "-x", "c", "/dev/null"];
    if works("mpirun", &["--version"]) && works("mpicc", &find_header) {
        return Ok(());
    }
    let packages = MPI_PACKAGES.join(" ");
    eprintln!("Installing {packages}");
    let apt = || {
        let mut command = Command::new("apt-get");
        command.env("DEBIAN_FRONTEND", "noninteractive").stdout(std::io::stderr());
        command
    };
    shell::run(apt().arg("update"))
        .and_then(|()| shell::run(apt().args(["install", "--yes"]).args(MPI_PACKAGES)))
        .with_context(|| {
            format!("Open MPI is needed: on Debian, `sudo apt-get install {packages}`")
        })
}

/// Processes that are killed if the benchmark ends before they do.
struct Ranks(Vec<Child>);

impl Ranks {
    fn spawn(ranks: usize, command: impl Fn(usize) -> Command) -> Result<Self> {
        let mut group = Self(Vec::new());
        for rank in 0..ranks {
            let mut command = command(rank);
            let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
            group.0.push(child.with_context(|| format!("cannot start {command:?}"))?);
        }
        Ok(group)
    }

    /// What they all printed.
    fn finish(&mut self) -> Result<String> {
        let mut output = String::new();
        for (rank, child) in self.0.iter_mut().enumerate() {
            child.stdout.as_mut().context("no pipe")?.read_to_string(&mut output)?;
            let status = child.wait()?;
            ensure!(status.success(), "rank {rank} ended with {status}");
        }
        Ok(output)
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
