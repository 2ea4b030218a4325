//! Carries a group's messages to Python and back, on a channel and two threads of their own. The
//! other end is the package `_worker/groups`.
//!
//! Invariant: Python is told to forget a sum only once no handle to it is left, and a reduction
//! keeps its handles until Python has said that it is over. So no collective writes to memory that
//! has been put to another use.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak, mpsc};

use flockstep_core::config::Compression;
use flockstep_core::message::group::{GroupMsg, Library, News, Note, Seat};
use flockstep_core::workload::DeviceSum;
use flockstep_core::{Buffer, Pool, Port, Round};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::additions::{self, Stage};
use crate::channel::Channel;
use crate::error::BridgeError;
use crate::interpreter::Interpreter;
use crate::lending;
use crate::protocol::Request;

/// More than the notes of the largest group. A message beyond it is lost, and its group times out.
const QUEUE: usize = 1 << 14;

/// The sums on the device that Python has heard of. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct Sums(Arc<Mutex<BTreeMap<String, Weak<String>>>>);

impl Sums {
    pub(crate) fn name(&self, sum: &DeviceSum) -> String {
        self.0.lock().insert(sum.name().into(), sum.watch());
        sum.name().into()
    }

    /// Those whose last handle has been dropped since the last call.
    pub(crate) fn forgotten(&self) -> Vec<String> {
        let mut known = self.0.lock();
        known.extract_if(.., |_, sum| sum.strong_count() == 0).map(|(name, _)| name).collect()
    }
}

/// Each is a method of `Groups` in Python.
#[derive(Serialize)]
#[serde(tag = "op", rename_all = "snake_case")]
enum Order {
    Join {
        group: Round,
        library: Library,
        rank: u32,
        size: u32,
        per_host: u32,
        shares_gpu: bool,
        address: IpAddr,
        seconds: f64,
    },
    Note(Note),
    /// It comes with a file that has the `elements` of each own subtree, and then those of the sum.
    TryOut {
        stages: Vec<Stage>,
        subtrees: usize,
        elements: usize,
    },
    Reduce {
        stages: Vec<Stage>,
        subtrees: Vec<String>,
        total: String,
        compression: Compression,
        forget: Vec<String>,
    },
    Leave,
}

#[derive(Deserialize)]
struct Told {
    group: Round,
    /// With none, the group has ended and uses no memory any more.
    news: Option<News>,
}

struct Link {
    channel: Channel,
    news: Port<(Round, News)>,
    sums: Sums,
    /// The latest group, and this worker's place in it.
    joined: Mutex<Option<(Round, Seat)>>,
    /// The sums of each group's reduction in flight.
    in_use: Mutex<BTreeMap<Round, Vec<DeviceSum>>>,
}

pub(crate) fn open(
    python: &mut Interpreter,
    sums: Sums,
    news: Port<(Round, News)>,
) -> Result<Port<GroupMsg>, BridgeError> {
    let (channel, theirs) = Channel::pair()?;
    python.request_with(&Request::OpenGroups, theirs.as_fd())?;
    python.answer::<()>()?.done()?;
    let (joined, in_use) = Default::default();
    let link = Arc::new(Link { channel, news, sums, joined, in_use });
    let ((queue, messages), listener) = (mpsc::sync_channel(QUEUE), Arc::clone(&link));
    let thread = |name: &str| std::thread::Builder::new().name(format!("flockstep-{name}"));
    thread("news").spawn(move || listener.report(listener.listen()))?;
    thread("group").spawn(move || messages.iter().for_each(|it| link.report(link.send(it))))?;
    Ok(Port::new(move |message| drop(queue.try_send(message))))
}

impl Link {
    fn report(&self, result: Result<(), BridgeError>) {
        if let (Err(error), Some((group, _))) = (result, *self.joined.lock()) {
            self.news.send((group, News::Failed(error.to_string())));
        }
    }

    /// Returns when Python has ended.
    fn listen(&self) -> Result<(), BridgeError> {
        loop {
            let Told { group, news } =
                serde_json::from_slice(&self.channel.receive(&mut || Ok(()))?)?;
            if matches!(news, None | Some(News::Reduced)) {
                self.in_use.lock().remove(&group);
            }
            news.into_iter().for_each(|news| self.news.send((group, news)));
        }
    }

    fn send(&self, message: GroupMsg) -> Result<(), BridgeError> {
        if let GroupMsg::Join { group, seat, .. } = message {
            *self.joined.lock() = Some((group, seat));
        }
        let Some((group, seat)) = *self.joined.lock() else {
            // The group was joined by a workload that this one has replaced.
            return Ok(());
        };
        let mut lent = None;
        let order = match message {
            GroupMsg::Join { address, .. } => {
                let Seat { library, rank, size, per_host, shares_gpu, patience } = seat;
                let seconds = patience.as_secs_f64();
                Order::Join { group, library, rank, size, per_host, shares_gpu, address, seconds }
            }
            GroupMsg::Note(note) => Order::Note(note),
            GroupMsg::Try { plan, subtrees, sum, elements } => {
                lent = Some(side_by_side(&[&subtrees[..], &[sum]].concat(), elements)?);
                Order::TryOut {
                    stages: additions::stages(&plan, &seat),
                    subtrees: subtrees.len(),
                    elements,
                }
            }
            GroupMsg::Reduce { plan, mut subtrees, sum, compression } => {
                let order = Order::Reduce {
                    stages: additions::stages(&plan, &seat),
                    subtrees: subtrees.iter().map(|subtree| self.sums.name(subtree)).collect(),
                    total: self.sums.name(&sum),
                    compression,
                    forget: self.sums.forgotten(),
                };
                subtrees.push(sum);
                self.in_use.lock().insert(group, subtrees);
                order
            }
            GroupMsg::Leave => Order::Leave,
        };
        let segment = lent.as_ref().map(|it| it.segment().ok_or(BridgeError::NotShared));
        let file = segment.transpose()?.map(|segment| segment.as_fd());
        self.channel.send(&serde_json::to_vec(&order)?, file, &mut || Ok(()))
    }
}

/// The first `elements` of each of the `sums`, in one buffer that can be lent.
fn side_by_side(sums: &[Arc<Buffer>], elements: usize) -> Result<Buffer, BridgeError> {
    let bytes = elements * size_of::<f32>();
    let mut all = lending::take(&Pool::new(), sums.len() * bytes)?;
    all.chunks_mut(bytes).zip(sums).for_each(|(row, sum)| row.copy_from_slice(&sum[..bytes]));
    Ok(all)
}
