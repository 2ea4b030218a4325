//! One scheduler's term in the run directory: what its events leave on disk.

use std::net::SocketAddr;

use flockstep_core::{Config, Event};

use crate::claim::write_config;
use crate::etcd::{self, Tenure};
use crate::outcome;
use crate::run_dir::{
    Fence, Journal, LOGS, Lock, Record, RunDirError, SUMMARY, failed_to, replace_json,
};

#[derive(Debug)]
pub struct Recorder {
    config: Config,
    record: Record,
    journal: Journal,
    /// With it, the record goes to etcd before it goes to the directory.
    tenure: Option<Tenure>,
    fence: Box<dyn Fence + Send + Sync>,
    /// Whether the last write to the journal failed. A spell of failures is reported once.
    journal_failing: bool,
    config_written: bool,
    /// That of a directory which it has made anew.
    lock: Option<Lock>,
}

impl Recorder {
    /// Makes a new term durable. The caller, or its launcher, holds the directory's lock.
    pub fn begin_term(
        config: &Config,
        address: Option<SocketAddr>,
        tenure: Option<Tenure>,
    ) -> Result<Self, RunDirError> {
        let dir = &config.run_dir;
        let mut record =
            Record::read(dir)?.ok_or_else(|| RunDirError::NotARun { path: dir.clone() })?;
        record.term += 1;
        (record.address, record.is_continuing) = (address, false);
        let (config, journal) = (config.clone(), Journal::open(dir)?);
        let recorder = Self {
            config,
            record,
            journal,
            fence: etcd::fence(dir, tenure.clone()),
            tenure,
            journal_failing: false,
            config_written: false,
            lock: None,
        };
        recorder.write_record().map(|()| recorder)
    }

    pub fn record(&self) -> &Record {
        &self.record
    }

    /// Writes the record as it is, to find out whether one more patch could be.
    pub fn make_room(&self) -> Result<(), RunDirError> {
        if self.tenure.is_some() && !Tenure::has_room(&self.record) {
            return Err(RunDirError::EtcdFull);
        }
        self.record.write(&self.config.run_dir, &*self.fence)
    }

    fn write_record(&self) -> Result<(), RunDirError> {
        self.tell_etcd(None)?;
        self.record.write(&self.config.run_dir, &*self.fence)
    }

    fn tell_etcd(&self, ended: Option<&Event>) -> Result<(), RunDirError> {
        self.tenure.as_ref().map_or(Ok(()), |tenure| tenure.write(&self.record, ended))
    }

    /// Makes the directory anew if it was deleted, and gives what to say of that. It fails if the
    /// directory has become another's.
    pub fn mend(&mut self) -> Result<Option<String>, RunDirError> {
        if !self.journal.is_gone() {
            return self.fence.check().map(|()| None);
        }
        let dir = &self.config.run_dir;
        match Record::read(dir)? {
            Some(found) if found.run == self.record.run => {}
            Some(_) => return Err(RunDirError::Replaced { path: dir.clone() }),
            None => {
                std::fs::create_dir_all(dir.join(LOGS)).map_err(failed_to("create", dir))?;
                // It is refused if this run still holds the old one.
                self.lock = Lock::share(dir).ok();
                self.record.write(dir, &*self.fence)?;
                write_config(&self.config, &*self.fence)?;
            }
        }
        self.journal.restore()?;
        Ok(Some(format!(
            "files of {} were deleted during the run. Its record, settings and events are \
             written again, and its next checkpoint will be whole",
            dir.display()
        )))
    }

    /// Writes what `event` promises. The run must not act on an event for which this fails.
    pub fn persist(&mut self, event: &Event) -> Result<(), RunDirError> {
        match event {
            Event::RevisionRecorded { revision } => {
                self.record.revisions.push(revision.clone());
                self.write_record()
            }
            Event::Patched { patch } => {
                self.record.patches = self.record.patches.with(patch.clone());
                self.write_record()
            }
            // A worker was admitted, so the settings are now known to be the run's.
            Event::WorkerJoined { .. } if !self.config_written => {
                self.config_written = true;
                write_config(&self.config, &*self.fence)
            }
            Event::RunFinished { summary, .. } => {
                replace_json(&self.config.run_dir, SUMMARY, summary, &*self.fence)?;
                self.tell_etcd(Some(event))
            }
            _ if outcome(event).is_some() => self.tell_etcd(Some(event)),
            _ => Ok(()),
        }
    }

    /// Adds `event` to the journal. Training outlasts a full disk, so a failure is only a warning.
    pub fn log(&mut self, event: &Event) -> Option<String> {
        self.fence.check().ok()?;
        let failure = self.journal.append(event).err();
        let known = std::mem::replace(&mut self.journal_failing, failure.is_some());
        failure.filter(|_| !known).map(|error| format!("{error}; events are lost until it works"))
    }
}
