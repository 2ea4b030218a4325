//! This process's place in a job, from the variables that the job's launcher sets. No I/O.
//!
//! Invariants:
//! - Every process of a job comes to the same [`Meeting`], port and name.
//! - Launchers nest, and each leaves the variables of those around it. The innermost counts.

mod hostlist;
#[cfg(test)]
mod tests;

use std::str::FromStr;

use flockstep_core::Digest;
use flockstep_run::{Error, ErrorKind};

/// Jobs get ports from these, which are below those that Linux hands out and torchrun's defaults.
const PORTS: std::ops::Range<u16> = 20_000..29_000;
/// A pod has its ports to itself, and a manifest may want to name this one.
const POD_PORT: u16 = 27_400;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rank {
    pub launcher: &'static str,
    pub index: u32,
    /// Its index among the processes of its host.
    pub local: u32,
    /// The processes of the job, if the launcher says.
    pub size: Option<u32>,
    pub meeting: Meeting,
    pub port: u16,
    /// What tells this job from another that has the same port.
    pub job: String,
}

/// How the others find rank 0.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Meeting {
    /// They are all on its host.
    Loopback,
    Host(String),
    /// The launcher does not say, which leaves the run directory.
    Unknown,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RankError {
    #[error(
        "`launch` finds no variables of srun, mpirun, torchrun or a Kubernetes indexed Job. \
         Start it with one of them, or set RANK, WORLD_SIZE, LOCAL_RANK and MASTER_ADDR; \
         on one host, use `run`"
    )]
    NoLauncher,
    #[error("this is a Slurm job's own shell, which runs once; put `srun` in front of the command")]
    NoStep,
    #[error("{launcher} has set {found}, but not {missing}")]
    Missing { launcher: &'static str, found: &'static str, missing: &'static str },
    #[error("{name}={value}: expected {expected}")]
    Bad { name: &'static str, value: String, expected: String },
}

impl From<RankError> for Error {
    fn from(error: RankError) -> Self {
        Self::new(ErrorKind::Usage, error)
    }
}

/// The names that one launcher has for the same things.
struct Dialect {
    launcher: &'static str,
    rank: &'static str,
    size: &'static str,
    local_rank: &'static str,
    local_size: &'static str,
    job: &'static [&'static str],
}

const TORCHRUN: Dialect = Dialect {
    launcher: "torchrun",
    rank: "RANK",
    size: "WORLD_SIZE",
    local_rank: "LOCAL_RANK",
    local_size: "LOCAL_WORLD_SIZE",
    job: &["MASTER_PORT", "SLURM_JOB_ID"],
};
const OPEN_MPI: Dialect = Dialect {
    launcher: "mpirun",
    rank: "OMPI_COMM_WORLD_RANK",
    size: "OMPI_COMM_WORLD_SIZE",
    local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
    local_size: "OMPI_COMM_WORLD_LOCAL_SIZE",
    job: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
};
/// MPICH, Intel MPI and MVAPICH.
const HYDRA: Dialect = Dialect {
    launcher: "mpiexec",
    rank: "PMI_RANK",
    size: "PMI_SIZE",
    local_rank: "MPI_LOCALRANKID",
    local_size: "MPI_LOCALNRANKS",
    job: &["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"],
};
const SRUN: Dialect = Dialect {
    launcher: "srun",
    rank: "SLURM_PROCID",
    size: "SLURM_STEP_NUM_TASKS",
    local_rank: "SLURM_LOCALID",
    local_size: "SLURM_STEP_TASKS_PER_NODE",
    job: &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"],
};
const POD_INDEX: &str = "JOB_COMPLETION_INDEX";

impl Rank {
    /// Whether its launcher ends the whole job when one process exits with a status other than 0.
    pub fn ends_with_any_process(&self) -> bool {
        !matches!(self.launcher, "srun" | "Kubernetes")
    }

    /// Whether its launcher stops and replaces one process at a time, while the job goes on.
    pub fn is_replaced_alone(&self) -> bool {
        self.launcher == "Kubernetes"
    }

    /// Reads the variables that `get` has. `run` tells jobs apart whose launcher does not.
    pub fn detect(get: impl Fn(&str) -> Option<String>, run: &str) -> Result<Self, RankError> {
        let variables = Variables(&|name| get(name).filter(|value| !value.is_empty()));
        let has = |name| variables.text(name).is_some();
        // srun speaks PMI too, and `mpiexec` may start its own daemons with srun.
        let is_hydra = has(HYDRA.rank) && (has(HYDRA.local_rank) || !has(SRUN.rank));
        let dialect = match () {
            () if has(TORCHRUN.rank) && has(TORCHRUN.size) => TORCHRUN,
            () if has(OPEN_MPI.rank) => OPEN_MPI,
            () if is_hydra => HYDRA,
            () if has(SRUN.rank) && has("SLURM_STEP_NODELIST") => SRUN,
            () if has(POD_INDEX) => return variables.pod(),
            () if has("SLURM_JOB_ID") => return Err(RankError::NoStep),
            () => return Err(RankError::NoLauncher),
        };
        variables.rank(&dialect, run)
    }
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    fn text(&self, name: &str) -> Option<String> {
        (self.0)(name)
    }

    fn number<T: FromStr>(&self, name: &'static str) -> Result<Option<T>, RankError> {
        let bad = |value| RankError::Bad { name, value, expected: "a whole number".into() };
        self.text(name).map(|value| value.trim().parse().map_err(|_| bad(value))).transpose()
    }

    fn rank(&self, dialect: &Dialect, run: &str) -> Result<Rank, RankError> {
        let launcher = dialect.launcher;
        let missing = RankError::Missing { launcher, found: dialect.rank, missing: dialect.size };
        let size: u32 = self.number(dialect.size)?.ok_or(missing)?;
        let index = self.number(dialect.rank)?.unwrap_or(0);
        if index >= size {
            let expected = format!("less than {}, which is {size}", dialect.size);
            return Err(RankError::Bad { name: dialect.rank, value: index.to_string(), expected });
        }
        let together = size == 1 || self.text(dialect.local_size) == Some(size.to_string());
        let local = self.number(dialect.local_rank)?.unwrap_or(0);
        let meeting = if together { Meeting::Loopback } else { self.first_host(dialect)? };

        let ids = Vec::from_iter(dialect.job.iter().filter_map(|name| self.text(name))).join(".");
        let job = format!("{launcher} {}", if ids.is_empty() { run } else { &ids });
        // torchrun's own store listens on this one.
        let taken = self.number::<u16>("MASTER_PORT")?;
        let hash = format!("{:.8}", Digest::of(job.as_bytes()));
        let offset = u32::from_str_radix(&hash, 16).unwrap_or(0) % PORTS.len() as u32;
        let port = PORTS.start + offset as u16;
        let port = port + u16::from(Some(port) == taken);
        Ok(Rank { launcher, index, local, size: Some(size), meeting, port, job })
    }

    fn first_host(&self, dialect: &Dialect) -> Result<Meeting, RankError> {
        // The daemons of an MPI launcher may be a step of their own, without mpirun's host.
        let is_srun = dialect.launcher == SRUN.launcher;
        let name = if is_srun { "SLURM_STEP_NODELIST" } else { "SLURM_JOB_NODELIST" };
        match (self.text("MASTER_ADDR"), self.text(name)) {
            (Some(host), _) => Ok(Meeting::Host(host)),
            (None, Some(list)) => hostlist::first(&list).map(Meeting::Host).ok_or_else(|| {
                RankError::Bad { name, value: list, expected: "hosts such as node[01-04]".into() }
            }),
            (None, None) => Ok(Meeting::Unknown),
        }
    }

    /// A pod is called `JOB-INDEX`, and others find it under a headless Service of the Job's name.
    fn pod(&self) -> Result<Rank, RankError> {
        let index: u32 = self.number(POD_INDEX)?.unwrap_or(0);
        let name = self.text("HOSTNAME").unwrap_or_default();
        let job = name.strip_suffix(&format!("-{index}"));
        let host = self.text("MASTER_ADDR").or(job.map(|job| format!("{job}-0.{job}")));
        Ok(Rank {
            launcher: "Kubernetes",
            index,
            local: 0,
            size: None,
            meeting: host.map_or(Meeting::Unknown, Meeting::Host),
            port: POD_PORT,
            job: format!("Kubernetes {}", job.unwrap_or("job")),
        })
    }
}
