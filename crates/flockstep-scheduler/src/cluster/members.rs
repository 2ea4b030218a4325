//! The table of the workers that have registered.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut, Index, IndexMut};
use std::sync::Arc;
use std::time::Duration;

use flockstep_core::message::comm::Peer;
use flockstep_core::message::control::{Commit, Registration};
use flockstep_core::{SessionId, WorkerId};

/// A registered worker. It dereferences to `S`, which is what training or jobs keep about it.
#[derive(Debug)]
pub(crate) struct Member<S> {
    pub(crate) peer: Peer,
    pub(crate) pid: u32,
    /// Its place in the order of joining.
    pub(crate) rank: u32,
    pub(super) session: SessionId,
    /// When it last sent a report.
    pub(crate) heard: Duration,
    /// Whether it has asked to leave.
    pub(crate) leaving: bool,
    /// A commit that it has yet to be told of. The commit is sent with its next order.
    pub(crate) unsent_commit: Option<Arc<Commit>>,
    pub(crate) state: S,
}

impl<S> Member<S> {
    pub(crate) fn id(&self) -> WorkerId {
        self.peer.id
    }
}

impl<S> Deref for Member<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.state
    }
}

impl<S> DerefMut for Member<S> {
    fn deref_mut(&mut self) -> &mut S {
        &mut self.state
    }
}

/// The members, in rank order. Indexing panics for a worker that is no member.
#[derive(Debug)]
pub(crate) struct Members<S> {
    by_rank: BTreeMap<u32, Member<S>>,
    ranks: BTreeMap<WorkerId, u32>,
    sessions: BTreeMap<SessionId, WorkerId>,
    /// How many have ever joined.
    pub(super) joins: u32,
}

impl<S> Members<S> {
    pub(super) fn new() -> Self {
        let (by_rank, ranks, sessions) = Default::default();
        Self { by_rank, ranks, sessions, joins: 0 }
    }

    pub(super) fn insert(
        &mut self,
        session: SessionId,
        new: &Registration,
        state: S,
        now: Duration,
    ) {
        let (&Registration { peer, pid, .. }, rank) = (new, self.joins);
        self.joins += 1;
        self.ranks.insert(peer.id, rank);
        self.sessions.insert(session, peer.id);
        let member = Member {
            peer,
            pid,
            rank,
            session,
            heard: now,
            leaving: false,
            unsent_commit: None,
            state,
        };
        self.by_rank.insert(rank, member);
    }

    pub(super) fn remove(&mut self, worker: WorkerId) -> Option<Member<S>> {
        let member = self.by_rank.remove(&self.ranks.remove(&worker)?)?;
        self.sessions.remove(&member.session);
        Some(member)
    }

    pub(crate) fn get(&self, worker: WorkerId) -> Option<&Member<S>> {
        self.by_rank.get(self.ranks.get(&worker)?)
    }

    pub(crate) fn of_session(&self, session: SessionId) -> Option<WorkerId> {
        self.sessions.get(&session).copied()
    }

    pub(crate) fn len(&self) -> u32 {
        self.by_rank.len() as u32
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Member<S>> + Clone {
        self.by_rank.values()
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Member<S>> {
        self.by_rank.values_mut()
    }

    /// The members in the order of their ids, and not of their ranks.
    pub(crate) fn by_id(&self) -> impl Iterator<Item = &Member<S>> {
        self.ranks.values().map(|rank| &self.by_rank[rank])
    }

    pub(crate) fn ids(&self, wanted: impl Fn(&Member<S>) -> bool) -> Vec<WorkerId> {
        self.iter().filter(|member| wanted(member)).map(Member::id).collect()
    }
}

impl<S> Index<WorkerId> for Members<S> {
    type Output = Member<S>;

    fn index(&self, worker: WorkerId) -> &Member<S> {
        &self.by_rank[&self.ranks[&worker]]
    }
}

impl<S> IndexMut<WorkerId> for Members<S> {
    fn index_mut(&mut self, worker: WorkerId) -> &mut Member<S> {
        self.by_rank.get_mut(&self.ranks[&worker]).expect("both maps have the same members")
    }
}
