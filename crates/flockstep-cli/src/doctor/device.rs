//! One rank's device, tried out with a workload that needs none of the user's code.

use std::sync::mpsc;

use flockstep_core::config::{Device, Python};
use flockstep_core::message::group::{GroupMsg, Libraries, News};
use flockstep_core::workload::{Built, MicroBatch};
use flockstep_core::{Config, Factory, Port, Round, WorkloadError};
use serde::{Deserialize, Serialize};

const WORKLOAD: &str = "flockstep._worker.checkup:workload";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Description {
    pub(super) name: String,
    /// Equal for devices that give the same bits.
    pub(super) kind: String,
    pub(super) libraries: Libraries,
}

/// A workload's side of groups.
pub(super) struct Member {
    pub(super) orders: Port<GroupMsg>,
    pub(super) news: mpsc::Receiver<(Round, News)>,
    _workload: Built,
}

pub(super) fn examine(
    factory: &Factory,
    config: &Config,
) -> Result<(Description, Option<Member>), WorkloadError> {
    let device = config.device.of_worker(0);
    if factory.name() != Python::FACTORY {
        // A program's own workload may need its data, so its device is only looked for.
        let found =
            factory.hardware(config)?.accelerators.into_iter().find(|it| it.device == device);
        let kind = found.map(|found| format!("{}, {}", found.name, found.backend));
        let name = match kind {
            Some(ref kind) => format!("{device} ({kind})"),
            None if device == Device::Cpu => device.to_string(),
            None => {
                return Err(WorkloadError::usage(format!("{device} is not here: see `devices`")));
            }
        };
        return Ok((
            Description { name, kind: kind.unwrap_or_default(), ..Default::default() },
            None,
        ));
    }
    let mut plain = Config::default();
    (plain.device, plain.python.exe) = (device.into(), config.python.exe.clone());
    plain.python.target = Some(WORKLOAD.into());
    let mut built = factory.build(&plain)?;
    let mut batch = MicroBatch::default();
    batch.samples = vec![0];
    let probe = built.workload.probe(&batch)?.filter(|probe| probe.micro_batch_time.is_some());
    let probe = probe.ok_or_else(|| WorkloadError::failed(format!("{device} does not compute")))?;
    let (tell, news) = mpsc::channel();
    let tell = Port::new(move |news| drop(tell.send(news)));
    let orders = built.workload.gradients().map_or(Ok(None), |it| it.open_groups(tell))?;
    let description =
        Description { name: probe.device, kind: probe.kind, libraries: probe.libraries };
    Ok((description, orders.map(|orders| Member { orders, news, _workload: built })))
}
