//! Serves sharded pipelines to Python, so that both frameworks read data with the same code.
//!
//! Invariants:
//! - The socket has an abstract name, so nothing is left behind, and only this user is served.
//! - Each of Python's processes and threads has its own connection. All share the pipelines, so a
//!   worker holds its shards once, however many loaders it has.

mod order;
mod service;

use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufRead, BufReader, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::thread;

use flockstep_core::workload::{build_for, building_for};
use rustix::net::{Shutdown, shutdown, sockopt};
use service::Service;

/// Tells Python the socket's name.
const SOCKET: &str = "_FLOCKSTEP_DATA_SOCKET";
/// Asks the `flockstep` command to serve a Python that is not part of a run.
const STANDALONE: &str = "_FLOCKSTEP_DATA_SERVE";

/// Accepts connections until it is dropped. Each is served until Python closes it.
pub(crate) struct Server {
    name: String,
    listener: UnixListener,
}

impl Server {
    pub(crate) fn start() -> io::Result<Self> {
        let name = format!("flockstep-data-{:016x}", RandomState::new().hash_one(()));
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        let (accepting, service) = (listener.try_clone()?, Arc::new(Service::default()));
        let named = || thread::Builder::new().name("flockstep-data".into());
        let run_dir = building_for();
        named().spawn(move || {
            for stream in accepting.incoming().map_while(Result::ok) {
                let (service, run_dir) = (service.clone(), run_dir.clone());
                _ = named().spawn(move || build_for(run_dir, || serve(&stream, &service)));
            }
        })?;
        Ok(Self { name, listener })
    }

    pub(crate) fn configure(&self, python: &mut Command) {
        python.env(SOCKET, &self.name);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = shutdown(&self.listener, Shutdown::Both);
    }
}

/// If a Python outside any run started this process to read its data, serves it until it ends.
/// It is public only for the `flockstep` command.
pub fn serve_data() -> Option<ExitCode> {
    std::env::var_os(STANDALONE)?;
    let served = Server::start().and_then(|server| {
        writeln!(io::stdout(), "{}", server.name)?;
        io::copy(&mut io::stdin(), &mut io::sink())
    });
    let served = served.inspect_err(|error| eprintln!("error: cannot serve data: {error}"));
    Some(served.map_or(ExitCode::FAILURE, |_| ExitCode::SUCCESS))
}

/// A request is a line of JSON. An answer is a line of JSON, and then as many bytes as it says.
fn serve(mut stream: &UnixStream, service: &Service) -> io::Result<()> {
    if sockopt::socket_peercred(stream)?.uid != rustix::process::geteuid() {
        return Ok(());
    }
    for request in BufReader::new(stream).lines() {
        let mut bytes = Vec::new();
        let mut answer = service.answer(&request?, &mut bytes);
        answer["bytes"] = bytes.len().into();
        stream.write_all(format!("{answer}\n").as_bytes())?;
        stream.write_all(&bytes)?;
    }
    Ok(())
}
