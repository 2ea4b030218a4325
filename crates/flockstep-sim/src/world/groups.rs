//! A model of the workloads' sides of a group, as unhelpful as NCCL may be: a collective whose peer
//! has died, frozen or left may wait for ever, and each member gets its result at its own time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use flockstep_core::message::group::{GroupMsg, News, Note, Plan};
use flockstep_core::tree::TreeSum;
use flockstep_core::workload::DeviceSum;
use flockstep_core::{Round, WorkerId};
use flockstep_device::machine::Input;

use super::{Happening, ToWorker, World};

/// How often a group that waits on a silent link is looked at.
const POLL: Duration = Duration::from_millis(200);

#[derive(Debug, Default)]
pub(super) struct Groups {
    by_id: BTreeMap<Round, Group>,
    memberships: BTreeMap<WorkerId, Round>,
    /// Whether the next group will copy wrongly, and whether the next collective will never end.
    pub(super) miswire: bool,
    pub(super) jam: bool,
}

#[derive(Debug, Default)]
struct Group {
    size: usize,
    /// All who have ever joined, by rank.
    members: BTreeMap<u32, WorkerId>,
    notes: BTreeMap<WorkerId, BTreeSet<String>>,
    /// What each member has asked of the collective in progress.
    posted: BTreeMap<WorkerId, Posted>,
    is_miswired: bool,
    is_jammed: bool,
    is_polled: bool,
}

#[derive(Debug)]
enum Posted {
    Trial { plan: Arc<Plan>, subtrees: Vec<Vec<f32>>, sum: Vec<f32> },
    Step { plan: Arc<Plan>, subtrees: Vec<DeviceSum>, sum: DeviceSum },
}

impl World<'_> {
    pub(super) fn tell_group(&mut self, worker: WorkerId, message: GroupMsg) {
        if let GroupMsg::Join { group: id, seat, .. } = message {
            self.leave_group(worker);
            self.groups.memberships.insert(worker, id);
            let group = self.groups.by_id.entry(id).or_default();
            group.size = seat.size as usize;
            group.is_miswired |= std::mem::take(&mut self.groups.miswire);
            assert!(group.members.insert(seat.rank, worker).is_none(), "two have one rank");
            let note = Note { key: seat.rank.to_string(), value: Vec::new() };
            return self.give_news(worker, id, News::Published(note), self.scenario.latency);
        }
        let Some(&id) = self.groups.memberships.get(&worker) else { return };
        let group = self.groups.by_id.get_mut(&id).expect("it has joined");
        let posted = match message {
            GroupMsg::Join { .. } | GroupMsg::Leave => return self.leave_group(worker),
            GroupMsg::Note(note) => {
                let notes = group.notes.entry(worker).or_default();
                if notes.insert(note.key) && notes.len() == group.size {
                    self.give_news(worker, id, News::Formed, self.scenario.bulk / 4);
                }
                return;
            }
            GroupMsg::Try { plan, subtrees, sum, .. } => {
                let subtrees = subtrees.iter().map(|it| it.as_slice().to_vec()).collect();
                Posted::Trial { plan, subtrees, sum: sum.as_slice().to_vec() }
            }
            GroupMsg::Reduce { plan, subtrees, sum, .. } => Posted::Step { plan, subtrees, sum },
        };
        // Trials come first, and would take every jam.
        if self.groups.jam && (matches!(posted, Posted::Step { .. }) || self.random.u8(..16) == 0) {
            (group.is_jammed, self.groups.jam) = (true, false);
        }
        assert!(group.posted.insert(worker, posted).is_none(), "{worker} posted two collectives");
        self.settle_group(id);
    }

    /// Its peers may or may not notice.
    pub(super) fn leave_group(&mut self, worker: WorkerId) {
        let Some(id) = self.groups.memberships.remove(&worker) else { return };
        let posted = &mut self.groups.by_id.get_mut(&id).expect("it has joined").posted;
        // A collective that is given up leaves its place half written.
        if let Some(Posted::Step { sum, .. }) = posted.remove(&worker)
            && let Some(memory) = self.workers.get(&worker).map(|it| &it.memory)
            && let Some(values) = memory.read(&sum)
        {
            memory.write(&sum, vec![1e3; values.len()]);
        }
        for peer in Vec::from_iter(posted.keys().copied()) {
            if self.random.u8(..4) == 0 {
                self.give_news(peer, id, News::Failed("a peer has gone".into()), Duration::ZERO);
            }
        }
    }

    /// A workload's side of its group ends with it.
    pub(super) fn rebuild_in_group(&mut self, worker: WorkerId) {
        if let Some(&id) = self.groups.memberships.get(&worker) {
            self.leave_group(worker);
            self.give_news(worker, id, News::Failed("it was rebuilt".into()), Duration::ZERO);
        }
    }

    pub(super) fn settle_group_of(&mut self, worker: WorkerId) {
        self.groups
            .memberships
            .get(&worker)
            .copied()
            .into_iter()
            .for_each(|id| self.settle_group(id));
    }

    pub(super) fn poll_group(&mut self, id: Round) {
        self.groups.by_id.entry(id).and_modify(|group| group.is_polled = false);
        self.settle_group(id);
    }

    fn settle_group(&mut self, id: Round) {
        let group = &self.groups.by_id[&id];
        let Some(root) = self.add_up(group).filter(|_| !group.is_jammed) else { return };
        let members = || group.members.values();
        let all_reach = members().all(|&one| members().all(|&other| self.link_works(one, other)));
        let group = self.groups.by_id.get_mut(&id).expect("it was just read");
        if !all_reach {
            if !std::mem::replace(&mut group.is_polled, true) {
                self.after(POLL, Happening::PollGroup(id));
            }
            return;
        }
        for (worker, posted) in std::mem::take(&mut group.posted) {
            let news = match posted {
                Posted::Trial { sum, .. } if sum == root => News::Passed { seconds: 0.0 },
                Posted::Trial { .. } => {
                    self.count("trial that found a difference");
                    News::Failed("its sum differs".into())
                }
                Posted::Step { sum, .. } => {
                    self.count("sum from a group");
                    self.workers[&worker].memory.write(&sum, root.clone());
                    News::Reduced
                }
            };
            let delay = self.scenario.latency.mul_f64(2.0 * self.random.f64());
            self.give_news(worker, id, news, delay);
        }
    }

    /// The root, if every member has posted and all subtrees are there.
    fn add_up(&self, group: &Group) -> Option<Vec<f32>> {
        let plan_of =
            |(Posted::Trial { plan, .. } | Posted::Step { plan, .. }): &Posted| plan.clone();
        let plan =
            plan_of(group.posted.values().next().filter(|_| group.posted.len() == group.size)?);
        assert!(
            group.posted.values().all(|it| plan_of(it) == plan),
            "members differ in their plan"
        );
        let mut sum = TreeSum::<Vec<f32>>::new(plan.leaves);
        for &(node, rank) in &plan.cover {
            let (worker, turn) =
                (group.members[&rank], plan.nodes_of(rank).iter().position(|&it| it == node)?);
            let subtree = match &group.posted[&worker] {
                Posted::Trial { subtrees, .. } => subtrees[turn].clone(),
                Posted::Step { subtrees, .. } => {
                    self.workers[&worker].memory.read(&subtrees[turn])?
                }
            };
            sum.push(node, subtree, |left, right| {
                left.iter().zip(right).map(|(a, b)| a + b).collect()
            });
        }
        let mut root = sum.finish().expect("the plan covers the tree");
        root[0] += f32::from(group.is_miswired) * (1.0 + root[0].abs());
        Some(root)
    }

    fn give_news(&mut self, worker: WorkerId, group: Round, news: News, delay: Duration) {
        self.after(delay, Happening::Worker(worker, ToWorker::Input(Input::Group(group, news))));
    }
}
