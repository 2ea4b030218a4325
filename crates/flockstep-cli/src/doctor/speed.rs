//! Times one form of the exchange among some ranks, which are a *team*.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flockstep_comm::Communicator;
use flockstep_core::message::comm::{CommError, Peer, ReduceOp};
use flockstep_core::message::group::{GroupMsg, News, Note, Plan, Seat};
use flockstep_core::tree::Node;
use flockstep_core::{Pool, Round};
use serde::{Deserialize, Serialize};

use super::device::Member;
use super::meeting::Meeting;

/// How long a team may take to go through the host, and a rank to say something.
pub(super) const PATIENCE: Duration = Duration::from_secs(8);
/// Gradients grow from the least size to the largest for as long as one takes less than `ENOUGH`.
const ELEMENTS: [usize; 4] = [1 << 17, 1 << 20, 1 << 23, 1 << 23];
const ENOUGH: f64 = 0.1;
const TURN: Duration = Duration::from_millis(20);

/// What one rank has of a measurement.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) enum Outcome {
    Busy,
    /// The bytes of gradient that were added up in a second.
    Speed(f64),
    Failed(String),
    /// It is in no team, or has given up because another rank has failed.
    Idle,
}

pub(super) fn through_host(comm: &Communicator, channel: u32, team: &[Peer]) -> Outcome {
    let measure = || {
        let (group, end) = (comm.group(channel, team)?, Instant::now() + PATIENCE);
        let left = || end.saturating_duration_since(Instant::now());
        let mut speed = 0.0_f64;
        for elements in ELEMENTS {
            let values = comm.zeros::<f32>(elements)?;
            group.barrier().timeout(left()).wait()?;
            let started = Instant::now();
            group.all_reduce(&values, ReduceOp::Sum).timeout(left()).wait()?;
            let own = [started.elapsed().as_secs_f64()];
            let seconds = group.all_reduce(&own, ReduceOp::Max).timeout(left()).wait()?[0];
            speed = speed.max((elements * size_of::<f32>()) as f64 / seconds);
            if seconds > ENOUGH {
                break;
            }
        }
        Ok::<_, CommError>(speed)
    };
    measure().map_or_else(|error| Outcome::Failed(error.to_string()), Outcome::Speed)
}

/// One rank's part in a group that forms, is timed with sums whose bits are checked, and ends.
pub(super) struct Trial<'a> {
    member: &'a Member,
    id: Round,
    seat: Seat,
    /// The members' ranks in the job.
    team: &'a [usize],
    elements: usize,
    /// The seconds of each sum so far. The first also connects the members.
    times: Vec<f64>,
    started: Instant,
}

impl<'a> Trial<'a> {
    /// It uses sums that suit a link on which the host form has this `speed`.
    pub(super) fn start(
        member: &'a Member,
        (id, seat): (Round, Seat),
        team: &'a [usize],
        address: IpAddr,
        speed: f64,
    ) -> Self {
        member.orders.send(GroupMsg::Join { group: id, seat, address });
        let elements =
            ((speed * ENOUGH) as usize / size_of::<f32>()).clamp(ELEMENTS[0], ELEMENTS[3]);
        Self { member, id, seat, team, elements, times: Vec::new(), started: Instant::now() }
    }

    /// Acts on the news so far, and adds to the `notes` that the others need.
    fn advance(&mut self, notes: &mut Vec<Note>) -> Outcome {
        while let Ok((group, news)) = self.member.news.recv_timeout(TURN) {
            match news {
                _ if group != self.id => continue,
                News::Failed(cause) => return Outcome::Failed(cause),
                News::Published(note) => {
                    notes.push(note);
                    continue;
                }
                News::Passed { seconds } => self.times.push(seconds),
                News::Formed | News::Reduced => {}
            }
            if let [_, one, other] = self.times[..] {
                return Outcome::Speed((self.elements * size_of::<f32>()) as f64 / one.min(other));
            } else if let Err(error) = self.add_up() {
                return Outcome::Failed(error.to_string());
            }
        }
        let patience = self.seat.patience + Duration::from_secs(1);
        match self.started.elapsed() > patience {
            true => Outcome::Failed(format!("it was not done within {patience:.0?}")),
            false => Outcome::Busy,
        }
    }

    /// The values are small whole numbers, whose sum is known in any order.
    fn add_up(&self) -> Result<(), flockstep_core::BufferError> {
        let Seat { rank, size, .. } = self.seat;
        let values = |times: u32, plus: u32| {
            let mut buffer = Pool::new().take(self.elements * size_of::<f32>())?;
            let pattern = Vec::from_iter((0..251).map(|value| (value * times + plus) as f32));
            let parts = buffer.as_mut_slice::<f32>().chunks_mut(pattern.len());
            parts.for_each(|part| part.copy_from_slice(&pattern[..part.len()]));
            Ok::<_, flockstep_core::BufferError>(Arc::new(buffer))
        };
        let plan = Plan { leaves: size, cover: (0..size).map(|it| (Node::leaf(it), it)).collect() };
        let (subtrees, sum) = (vec![values(1, rank)?], values(size, (0..size).sum())?);
        let (plan, elements) = (Arc::new(plan), self.elements);
        self.member.orders.send(GroupMsg::Try { plan, subtrees, sum, elements });
        Ok(())
    }
}

/// Relays the notes of every team's group until all are done, and returns each rank's outcome.
pub(super) fn through_groups(
    meeting: &mut Meeting,
    mut trial: Option<Trial<'_>>,
) -> io::Result<Vec<Option<Outcome>>> {
    let mut outcome = if trial.is_some() { Outcome::Busy } else { Outcome::Idle };
    loop {
        let mut notes = Vec::new();
        if let Some(trial) = trial.as_mut().filter(|_| outcome == Outcome::Busy) {
            outcome = trial.advance(&mut notes);
        }
        let all = meeting.share((outcome.clone(), notes), PATIENCE)?;
        let is_over = all.iter().flatten().all(|(outcome, _)| *outcome != Outcome::Busy);
        if let Some(Trial { member, team, .. }) = &trial {
            let mates = || team.iter().map(|&rank| all[rank].as_ref());
            let notes = mates().flatten().flat_map(|(_, notes)| notes.iter().cloned());
            notes.for_each(|note| member.orders.send(GroupMsg::Note(note)));
            let has_failed = mates().any(|it| matches!(it, None | Some((Outcome::Failed(_), _))));
            if has_failed && outcome == Outcome::Busy {
                outcome = Outcome::Idle;
            }
            if is_over {
                member.orders.send(GroupMsg::Leave);
            }
        }
        if is_over {
            return Ok(all.into_iter().map(|said| said.map(|(outcome, _)| outcome)).collect());
        }
    }
}
