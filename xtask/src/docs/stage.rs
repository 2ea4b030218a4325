//! Runs the blocks of a page as a reader would: in order, in one shell, in a folder of their own.
//!
//! Invariant: nothing leaves this machine. Loopback stands in for the manual's hosts, and the shell
//! inherits no setting, proxy or credential.

use std::ffi::OsString;
use std::fmt::Write;
use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::time::Instant;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::page::Page;
use crate::{peers, python, shell, test};

const PROGRAMS: [&str; 4] = ["flockstep", "flockstep-sim", "chaos", "compose"];
const BURN_PROGRAMS: [&str; 2] = ["digits", "predict"];
/// What the Python blocks need beside torch.
const PACKAGES: [&str; 3] = ["grpcio-tools==1.76.*", "cloudpickle", "safetensors"];
/// The page whose files every page has, as they all speak of its `train.py`.
const FIRST_PAGE: &str = "docs/start.md";
const HOSTS: [&str; 2] = ["0.0.0.0:", "head:"];
/// The manual's ports, for which free ones stand in.
const PORTS: [u16; 4] = [7000, 7070, 7071, 7072];
const TIME_LIMIT: &str = "10m";
/// A run spends most of its time importing torch on one core.
const PAGES_AT_ONCE: usize = 2;

pub(super) struct Stage<'a> {
    folder: TempDir,
    first_page: Option<&'a Page>,
    variables: Vec<(&'static str, OsString)>,
}

impl<'a> Stage<'a> {
    /// Builds and installs what the `played` pages need. `built` is a folder that has the programs.
    pub(super) fn new(built: Option<&Path>, pages: &'a [Page], played: &[&Page]) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let mut path = vec![folder.path().join("bin")];
        fs::create_dir(&path[0])?;
        for program in programs(built, played.iter().any(|page| page.needs_burn()))? {
            let found = program.canonicalize().with_context(|| program.display().to_string())?;
            symlink(found, path[0].join(program.file_name().unwrap_or_default()))?;
        }
        let mut variables = vec![("CHECKOUT", shell::root().into())];
        if played.iter().any(|page| page.needs_python()) {
            path.push(peers::bin()?);
            let packages = python::packages(&peers::environment("manual", &PACKAGES)?)?;
            let ours = shell::root().join("crates/flockstep-python/python");
            variables.push(("PYTHONPATH", env::join_paths([ours, packages.into()])?));
        }
        path.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
        variables.push(("PATH", env::join_paths(path)?));
        let first_page = pages.iter().find(|page| page.name == FIRST_PAGE);
        Ok(Self { folder, first_page, variables })
    }

    /// The folder of the programs.
    pub(super) fn programs(&self) -> PathBuf {
        self.folder.path().join("bin")
    }

    /// Runs `pages`, and returns a problem for each that fails.
    pub(super) fn play(&self, pages: &[&Page]) -> Vec<String> {
        let next = AtomicUsize::new(0);
        let player = || {
            let mine = std::iter::from_fn(|| pages.get(next.fetch_add(1, Ordering::Relaxed)));
            let mine = mine.filter(|page| page.steps().next().is_some());
            Vec::from_iter(mine.filter_map(|page| {
                self.play_page(page).err().map(|cause| format!("{}: {cause:#}", page.name))
            }))
        };
        thread::scope(|scope| {
            let players = [(); PAGES_AT_ONCE].map(|()| scope.spawn(player));
            players.into_iter().flat_map(|it| it.join().expect("it does not panic")).collect()
        })
    }

    fn play_page(&self, page: &Page) -> Result<()> {
        let started = Instant::now();
        let home = self.folder.path().join(page.name.replace('/', "-"));
        fs::create_dir_all(home.join("target"))?;
        symlink(self.programs(), home.join("target/release"))?;
        for name in ["examples", "README.md"] {
            symlink(shell::root().join(name), home.join(name))?;
        }
        for (name, block) in self.first_page.into_iter().chain([page]).flat_map(Page::files) {
            fs::write(home.join(name), &block.text)?;
        }
        fs::write(home.join("page.sh"), on_loopback(script(page)?)?)?;

        let log = File::create(home.join("page.log"))?;
        let status = Command::new("timeout")
            .args(["--verbose", "--kill-after=30s", TIME_LIMIT, "bash", "page.sh"])
            .current_dir(&home)
            .env_clear()
            .envs(self.variables.iter().cloned())
            .env("HOME", &home)
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .status()
            .context("cannot start `timeout`")?;
        let output = String::from_utf8_lossy(&fs::read(home.join("page.log"))?).into_owned();
        ensure!(status.success(), "its last block below ended with {status}\n{output}");
        let (blocks, seconds) = (page.steps().count(), started.elapsed().as_secs());
        eprintln!("{} ... ok ({blocks} run, in {seconds} s)", page.name);
        Ok(())
    }
}

/// Both builds are those of the other tests, so after them there is little to do.
fn programs(built: Option<&Path>, burn: bool) -> Result<Vec<PathBuf>> {
    if built.is_none() {
        shell::run(test::without_burn("build").args(["--bins", "--tests"]))?;
        if burn {
            shell::run(shell::cargo_for_burn("test", &[]).args(["--release", "--no-run"]))?;
        }
    }
    let folder = |profile| built.map_or_else(|| shell::target_dir().join(profile), Path::to_owned);
    let mut programs = Vec::from(PROGRAMS.map(|name| folder("debug").join(name)));
    if burn {
        programs.extend(BURN_PROGRAMS.map(|name| folder("release").join(name)));
    }
    Ok(programs)
}

fn script(page: &Page) -> Result<String> {
    let mut script = include_str!("stage.sh").to_owned();
    for block in page.steps() {
        let hook = |key| block.mark(key).unwrap_or_default();
        let code = match &*block.language {
            "python" => format!("python - <<'END_OF_BLOCK'\n{}END_OF_BLOCK", block.text),
            _ => block.text.clone(),
        };
        let (place, before, after) = (&block.place, hook("before"), hook("after"));
        writeln!(script, "echo '== {place}'\n{before}\n{code}\n{after}")?;
    }
    Ok(script)
}

fn on_loopback(mut script: String) -> Result<String> {
    for host in HOSTS {
        script = script.replace(host, "127.0.0.1:");
    }
    for port in PORTS {
        script = script.replace(&format!(":{port}"), &format!(":{}", free_port()?));
    }
    Ok(script)
}

/// A port below those that Linux and `launch` hand out, so that it stays free until it is used.
fn free_port() -> Result<u16> {
    static TRIED: AtomicU32 = AtomicU32::new(0);
    let first = std::process::id() % 100 * 100;
    (0..10_000)
        .map(|_| 10_000 + ((first + TRIED.fetch_add(1, Ordering::Relaxed)) % 10_000) as u16)
        .find(|&port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok())
        .context("no port from 10000 to 19999 is free")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_fails_with_the_first_command_that_does_and_stays_on_loopback() {
        let root = tempfile::tempdir().unwrap();
        PROGRAMS.iter().for_each(|name| fs::write(root.path().join(name), "").unwrap());
        let text = "```sh\nat=0.0.0.0:7000; sleep 1000 &\n```\n\
                    ```sh skip=never\necho skipped\n```\n\
                    ```sh\necho $at; false | true; echo beyond\n```\n";
        let page = Page::of(root.path(), "a.md", text);
        let problems = Stage::new(Some(root.path()), &[], &[&page]).unwrap().play(&[&page]);
        let [problem] = &problems[..] else { panic!("{problems:?}") };
        assert!(problem.contains("status: 1\n== a.md:1\n== a.md:7\n127.0.0.1:1"), "{problem}");
        assert!(!problem.contains("beyond"), "{problem}");
    }
}
