//! The exchange from device to device.
//!
//! A *group* is all of a run's workers, joined by a library such as NCCL. The library only copies.
//! Each member gets one slice of every subtree, finishes the tree for that slice, and gives the
//! result to all. So the bits are those of any other exchange.
//!
//! ```text
//!              GroupOrder             GroupMsg
//!  scheduler -------------> device -------------> workload <== the library ==> other workloads
//!            <-------------        <-------------
//!                 News                  News
//! ```
//!
//! A group is named by the round of its [`Join`](GroupOrder::Join), and is never mended. When
//! anything goes wrong, the step is redone through the host and another group forms.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::Compression;
use crate::tree::Node;
use crate::workload::DeviceSum;
use crate::{Buffer, Round};

/// What carries a group's bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Library {
    /// NVIDIA's, between GPUs.
    Nccl,
    /// Its twin over TCP, which needs no GPU.
    Gloo,
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Nccl => "nccl",
            Self::Gloo => "gloo",
        })
    }
}

/// The version of each library that a worker can use, or why it cannot.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the struct's text covers the libraries")]
pub struct Libraries {
    pub nccl: Result<String, String>,
    pub gloo: Result<String, String>,
    /// What tells its GPU from any other, if it has one.
    pub gpu: Option<String>,
}

impl Libraries {
    /// Those of a worker that can use none, for this `reason`.
    pub fn none(reason: &str) -> Self {
        Self { nccl: Err(reason.into()), gloo: Err(reason.into()), gpu: None }
    }

    /// Whether any two of `all` are on one GPU.
    pub fn share_a_gpu<'a>(all: impl Iterator<Item = &'a Self>) -> bool {
        let mut seen = BTreeSet::new();
        all.filter_map(|it| it.gpu.as_ref()).any(|gpu| !seen.insert(gpu))
    }

    /// What it has of `library`.
    pub fn get(&self, library: Library) -> &Result<String, String> {
        match library {
            Library::Nccl => &self.nccl,
            Library::Gloo => &self.gloo,
        }
    }
}

impl Default for Libraries {
    fn default() -> Self {
        Self::none("the workload is not PyTorch's")
    }
}

/// One worker's place in a group.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    /// The group's library.
    pub library: Library,
    /// The worker's number, from 0.
    pub rank: u32,
    /// The number of members.
    pub size: u32,
    /// The members on each host, whose ranks are side by side. It is 1 if hosts differ in that.
    pub per_host: u32,
    /// Whether some members share a GPU.
    pub shares_gpu: bool,
    /// How long the library may take to connect the members.
    pub patience: Duration,
}

impl Seat {
    /// That of rank 0, for `members` that are on these hosts and have these libraries.
    pub fn first(library: Library, members: &[(IpAddr, &Libraries)], patience: Duration) -> Self {
        let mut hosts = members.chunk_by(|one, other| one.0 == other.0).map(<[_]>::len);
        let per_host = hosts.next().filter(|&first| hosts.all(|count| count == first));
        let shares_gpu = Libraries::share_a_gpu(members.iter().map(|member| member.1));
        let (size, per_host) = (members.len() as u32, per_host.unwrap_or(1) as u32);
        Self { library, rank: 0, size, per_host, shares_gpu, patience }
    }
}

/// What a library wants the other members to know while a group forms, such as an address. It
/// travels through the scheduler, so a group opens no port for that.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "both are the library's own")]
pub struct Note {
    pub key: String,
    pub value: Vec<u8>,
}

/// Who holds which subtrees of a step.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    /// The leaves of the tree.
    pub leaves: u32,
    /// A disjoint cover of the tree from left to right, with the rank that holds each subtree.
    pub cover: Vec<(Node, u32)>,
}

impl Plan {
    /// The subtrees of one member, from left to right.
    pub fn nodes_of(&self, rank: u32) -> Vec<Node> {
        self.cover.iter().filter(|held| held.1 == rank).map(|held| held.0).collect()
    }
}

/// What the scheduler tells a device about its group.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum GroupOrder {
    /// Leave any group, and form a new one behind the training.
    Join(Seat),
    /// Another member has published this.
    Note(Note),
    /// Steps have this plan from now on.
    Plan(Arc<Plan>),
    /// The next attempt goes through the host, and is the group's trial if it is committed.
    Try,
    /// An attempt at the next step through the group. It replaces any earlier attempt.
    Step,
    /// Leave the group, and end whatever it is doing.
    Leave,
}

/// What a device tells its workload's side of the group, whatever the compute thread is doing.
/// `subtrees` are the member's own, from left to right.
#[derive(Debug)]
#[expect(missing_docs, reason = "each variant's text covers its fields")]
pub enum GroupMsg {
    /// Leave any group, and form this one. The library listens on `address`.
    Join { group: Round, seat: Seat, address: IpAddr },
    /// Another member has published this.
    Note(Note),
    /// Add up the first `elements` of `subtrees`, and compare the result with those of `sum`.
    Try { plan: Arc<Plan>, subtrees: Vec<Arc<Buffer>>, sum: Arc<Buffer>, elements: usize },
    /// Add up `subtrees` as their buckets are computed, into `sum`, which may be one of them.
    Reduce { plan: Arc<Plan>, subtrees: Vec<DeviceSum>, sum: DeviceSum, compression: Compression },
    /// Leave the group, and end whatever it is doing.
    Leave,
}

/// What a member says of its group.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "each variant's text covers its fields")]
pub enum News {
    /// The other members need this.
    Published(Note),
    /// It is connected.
    Formed,
    /// The trial gave the right bits, in this many `seconds`.
    Passed { seconds: f64 },
    /// It holds the sum.
    Reduced,
    /// It has left the group, for this reason.
    Failed(String),
}
