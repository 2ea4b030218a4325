//! What a coordinator reports about itself.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A coordinator's members and checkpoints. It displays as a line for each.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// The live workers, in rank order.
    pub members: Vec<Member>,
    /// The checkpoints that are remembered, oldest first.
    pub checkpoints: Vec<Checkpoint>,
}

/// A registered worker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Member {
    /// The id that it chose.
    pub id: String,
    /// The rank that it was given.
    pub rank: i32,
    /// The address that it gave for its peers.
    pub address: String,
    /// The time since it registered or last sent a heartbeat.
    pub silent_seconds: f64,
}

/// A checkpoint barrier.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Checkpoint {
    /// `ckpt-<epoch>`.
    pub id: String,
    /// The epoch that it was started for.
    pub epoch: i32,
    /// Where its workers say that it is.
    pub path: String,
    /// All who were registered at its start, in rank order.
    pub workers: Vec<Participant>,
    /// How far it has come.
    #[serde(flatten)]
    pub state: CheckpointState,
}

/// A worker's part in a checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Participant {
    /// The worker's id.
    pub id: String,
    /// Its rank at the checkpoint's start.
    pub rank: i32,
    /// Whether it has ended the checkpoint.
    pub done: bool,
}

/// How far a checkpoint has come.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum CheckpointState {
    /// Some of its workers have yet to end it.
    InProgress,
    /// All its workers have ended it.
    Complete,
    /// It can no longer complete.
    Aborted {
        /// Why, in words.
        reason: String,
    },
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "coordinator members: {}", self.members.len())?;
        for Member { id, rank, address, silent_seconds } in &self.members {
            write!(f, "\n  rank {rank}: {id} at {address}, silent for {silent_seconds:.1}s")?;
        }
        write!(f, "\ncoordinator checkpoints: {}", self.checkpoints.len())?;
        for Checkpoint { id, path, workers, state, .. } in &self.checkpoints {
            write!(f, "\n  {id} at {path}: ")?;
            match state {
                CheckpointState::Complete => write!(f, "complete")?,
                CheckpointState::Aborted { reason } => write!(f, "aborted, as {reason}")?,
                CheckpointState::InProgress => {
                    let late = workers.iter().filter(|worker| !worker.done);
                    let late: Vec<_> = late.map(|worker| worker.id.as_str()).collect();
                    let (named, others) = late.split_at(late.len().min(8));
                    write!(f, "in progress, waiting for {}", named.join(", "))?;
                    if !others.is_empty() {
                        write!(f, " and {} more", others.len())?;
                    }
                }
            }
        }
        Ok(())
    }
}
