//! The `coordinator` command: membership and checkpoint barriers for other trainers, with no run.

use std::time::Duration;

use clap::{ArgMatches, Command};
use flockstep_coordinator::{Coordinator, Server};
use flockstep_core::Config;
use flockstep_launch::signals::Signals;
use flockstep_rpc as rpc;
use flockstep_run::Error;
use flockstep_run::settings::{self, Layer, Setting, Source};

use super::{access, flag, progress, tool};

const TIMEOUT: &str = "heartbeat-timeout";
/// How long the calls in flight have once it is asked to stop.
const GRACE: Duration = Duration::from_secs(2);

pub(super) fn command() -> Command {
    let timeout = flag::with_variable(TIMEOUT, "TIME", "How long a member may be silent");
    Command::new("coordinator")
        .about("Serve distributed.Coordinator over gRPC, with no workload")
        .after_help("SIGTERM or SIGINT stops it gracefully, and a second SIGINT at once.")
        .arg(flag::listen("Where it listens; port 0 picks a free one"))
        .arg(timeout.default_value("10s"))
        .args(access::arguments())
}

pub(super) async fn run(arguments: &ArgMatches) -> Result<(), Error> {
    let mut flags = Layer::new(Source::Flags);
    let setting = Setting::all().find(|setting| setting.key == TIMEOUT);
    if let Some((setting, text)) = setting.zip(arguments.get_one::<String>(TIMEOUT)) {
        flags.insert(setting, text.clone())?;
    }
    let timeout = settings::resolve(Config::default(), [&flags])?.heartbeat_timeout;
    let (access, signals) = (access::given(arguments)?, Signals::install()?);
    let listen = flag::text(arguments, "listen").unwrap_or_default();
    let (listener, address) = rpc::listen(listen, &access.security)?;
    let coordinator = Coordinator::new(timeout);
    let with_status = |routes| rpc::add_admin(routes, coordinator.clone(), None);
    let server = Server::start(listener, &coordinator, &access.security, with_status)?;
    tool::print(format_args!("listening on {address}"))?;
    if let Some(warning) = flockstep_launch::site::openness(address, &access) {
        progress::print(&format!("warning: {warning}"));
    }

    let (drain, abort) = signals.split();
    let graceful = async {
        drain.await;
        server.stop(GRACE).await;
    };
    tokio::select! {
        () = graceful => {}
        () = abort => {}
    }
    Ok(())
}
