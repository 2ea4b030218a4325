//! The pipe on which a launched scheduler sends its notices to the launcher, as lines of JSON.
//!
//! A notice is in the pipe before the scheduler acts on it, unless the launcher is far behind. The
//! scheduler never waits for a launcher, which may be stopped or stuck on its terminal.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};

use flockstep_run::{Notice, outcome};
use parking_lot::Mutex;
use rustix::io::ioctl_fionbio;
use tokio::io::{AsyncBufReadExt, BufReader, Split};
use tokio::net::unix::pipe;

/// With this many bytes unsent, notices other than the last event are dropped. The journal has them.
const MAX_BACKLOG: usize = 1 << 20;

/// The scheduler's end.
#[derive(Debug)]
pub struct Uplink {
    pipe: File,
    backlog: Mutex<Vec<u8>>,
}

impl Uplink {
    pub fn new(pipe: impl AsFd) -> io::Result<Self> {
        let pipe = File::from(pipe.as_fd().try_clone_to_owned()?);
        ioctl_fionbio(&pipe, true)?;
        // The newline parts the first notice from anything that the program has printed.
        Ok(Self { pipe, backlog: Mutex::new(vec![b'\n']) })
    }

    pub fn send(&self, notice: &Notice) {
        let mut backlog = self.backlog.lock();
        let is_last = matches!(notice, Notice::Event(event) if outcome(event).is_some());
        if let (true, Ok(line)) =
            (backlog.len() < MAX_BACKLOG || is_last, serde_json::to_vec(notice))
        {
            backlog.extend(line);
            backlog.push(b'\n');
        }
        if let Ok(written) = (&self.pipe).write(&backlog) {
            backlog.drain(..written);
        }
    }

    /// Waits until the launcher has room for the rest.
    pub fn finish(&self) -> io::Result<()> {
        ioctl_fionbio(&self.pipe, false)?;
        (&self.pipe).write_all(&std::mem::take(&mut *self.backlog.lock()))
    }
}

/// The launcher's end.
#[derive(Debug)]
pub(super) struct Downlink(Split<BufReader<pipe::Receiver>>);

impl Downlink {
    pub(super) fn new(pipe: impl Into<OwnedFd>) -> io::Result<Self> {
        Ok(Self(BufReader::new(pipe::Receiver::from_owned_fd(pipe.into())?).split(b'\n')))
    }

    /// The next notice, or `None` once the scheduler is gone. It is safe to cancel.
    pub(super) async fn next(&mut self) -> Option<Notice> {
        loop {
            if let Ok(notice) = serde_json::from_slice(&self.0.next_segment().await.ok()??) {
                return Some(notice);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use flockstep_core::Event;

    use super::*;

    #[tokio::test]
    async fn a_launcher_that_does_not_read_holds_nothing_up_and_gets_the_last_event() {
        let (reader, mut writer) = io::pipe().unwrap();
        writer.write_all(b"a banner with no newline \xff").unwrap();
        let uplink = Uplink::new(writer).unwrap();
        let (chatter, sent) = (Notice::Warning("x".repeat(1000)), 5000);
        let last = Notice::Event(Event::RunStopped { step: 7, checkpoint: Some(7) });
        uplink.send(&Notice::Alive);
        (0..sent).for_each(|_| uplink.send(&chatter));
        uplink.send(&last);
        let finish = std::thread::spawn(move || uplink.finish());

        let (mut downlink, mut notices) = (Downlink::new(reader).unwrap(), Vec::new());
        while let Some(notice) = downlink.next().await {
            notices.push(notice);
        }
        finish.join().unwrap().unwrap();
        assert_eq!((notices.first(), notices.last()), (Some(&Notice::Alive), Some(&last)));
        assert!(notices.len() < sent / 2, "the backlog has a bound");
    }
}
