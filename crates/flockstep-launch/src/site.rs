//! A scheduler's socket, who may use it, and what it shows. A launcher hands these to its children.

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;

use flockstep_core::Port;
use flockstep_core::config::SECRET_VARIABLE;
use flockstep_rpc as rpc;
use flockstep_rpc::network::{self, Advertised};
use flockstep_run::settings::variable_of;
use flockstep_run::{Error, Notice};
use flockstep_security::{Secret, Security};

/// The hidden flag that names the job which `launch` was started in.
pub const JOB: &str = "job";
/// The flags of the three files that TLS needs.
pub const TLS: [&str; 3] = ["tls-ca", "tls-cert", "tls-key"];
/// The value of `--dashboard` for no dashboard.
pub const OFF: &str = "off";

#[derive(Debug)]
pub struct Site {
    pub listener: TcpListener,
    pub bound: SocketAddr,
    /// What others dial.
    pub address: SocketAddr,
    pub advertised: Option<Advertised>,
    pub access: Access,
    pub job: Option<String>,
    pub watch: Watch,
}

impl Site {
    /// Listens on the address that `flag` has given.
    pub fn open(
        flag: &'static str,
        listen: &str,
        advertised: Option<Advertised>,
        access: Access,
    ) -> Result<Self, Error> {
        let (listener, bound) = rpc::listen_for(flag, listen, &access.security)?;
        let address = network::scheduler_address(listen, bound, advertised)?;
        Ok(Self {
            listener,
            bound,
            address,
            advertised,
            access,
            job: None,
            watch: Watch::default(),
        })
    }

    pub fn warn_if_open(&self, notices: &Port<Notice>) {
        if let Some(warning) = openness(self.bound, &self.access) {
            notices.send(Notice::Warning(warning));
        }
        if let Some(bound) = self.watch.dashboard.filter(|&it| openness(it, &self.access).is_some())
        {
            let warning = format!(
                "the dashboard listens on {}, and anyone can see it (--insecure)",
                bound.ip()
            );
            notices.send(Notice::Warning(warning));
        }
    }
}

/// The warning for a port that lets anyone in.
pub fn openness(bound: SocketAddr, access: &Access) -> Option<String> {
    (access.security.is_insecure() && !bound.ip().is_loopback()).then(|| {
        format!(
            "{bound} is open to all (--insecure): \
             anyone who reaches this host can join the run, read its model and change it"
        )
    })
}

/// The run's secret and certificates.
#[derive(Debug, Clone)]
pub struct Access {
    pub security: Security,
    pub tls: Option<[PathBuf; 3]>,
}

impl Access {
    /// Gives a child the same, through its environment, which only its own user can read.
    pub(crate) fn hand_down(&self, child: &mut std::process::Command) {
        for flag in ["credentials", "secret-file", "tls-dir"].into_iter().chain(TLS) {
            child.env_remove(variable_of(flag));
        }
        child.env(SECRET_VARIABLE, self.security.secret().map_or("", Secret::expose));
        child.env(variable_of("insecure"), self.security.is_insecure().to_string());
        child.envs(TLS.map(variable_of).iter().zip(self.tls.iter().flatten()));
    }
}

/// What a scheduler is to show.
#[derive(Debug, Clone, Copy, Default)]
pub struct Watch {
    /// Port 0 stands for the port of the run's last dashboard, or else for any.
    pub dashboard: Option<SocketAddr>,
    pub tensorboard: bool,
    pub trace: bool,
}

impl Watch {
    /// The flags that hand it down.
    pub fn flags(&self) -> [String; 3] {
        [
            format!("--dashboard={}", self.dashboard.map_or(OFF.into(), |it| it.to_string())),
            format!("--tensorboard={}", self.tensorboard),
            format!("--trace={}", self.trace),
        ]
    }

    /// Whether the run's processes are to record their metrics.
    pub fn measures(&self) -> bool {
        self.dashboard.is_some() || self.trace
    }
}
