//! Which of this process's buffers Python has mapped.
//!
//! Invariant: a buffer that was freed here is unmapped there at the next loan, so Python keeps no
//! memory alive for longer than a step.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};

use flockstep_buffer::Segment;
use flockstep_core::{Buffer, Pool};
use serde::Serialize;

use crate::error::BridgeError;

/// A pool shares only large buffers. Pages that are never touched take no memory.
const MIN_SHARED_BYTES: usize = 64 << 10;

/// How long Python keeps a buffer mapped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Term {
    /// Until it is freed, because a pool will bring it back.
    Lasting,
    /// For this request.
    Once,
}

#[derive(Debug, Serialize)]
pub(crate) struct Loan {
    id: u64,
    keep: bool,
    forget: Vec<u64>,
}

#[derive(Default)]
pub(crate) struct Lender {
    mapped: BTreeMap<u64, Weak<Segment>>,
}

impl Lender {
    /// The loan of `buffer`, with its file unless Python has that already.
    pub(crate) fn lend<'a>(
        &mut self,
        buffer: &'a Buffer,
        term: Term,
    ) -> Result<(Loan, Option<BorrowedFd<'a>>), BridgeError> {
        Ok(self.lend_segment(buffer.segment().ok_or(BridgeError::NotShared)?, term))
    }

    pub(crate) fn lend_segment<'a>(
        &mut self,
        segment: &'a Arc<Segment>,
        term: Term,
    ) -> (Loan, Option<BorrowedFd<'a>>) {
        let freed = self.mapped.extract_if(.., |_, segment| segment.strong_count() == 0);
        let forget = freed.map(|(id, _)| id).collect();
        let (id, keep) = (segment.id(), term == Term::Lasting);
        let file = (!self.mapped.contains_key(&id)).then(|| segment.as_fd());
        if keep {
            self.mapped.insert(id, Arc::downgrade(segment));
        }
        (Loan { id, keep, forget }, file)
    }
}

/// A buffer of at least `bytes` bytes that can be lent.
pub(crate) fn take(pool: &Pool, bytes: usize) -> Result<Buffer, BridgeError> {
    Ok(pool.take(bytes.max(MIN_SHARED_BYTES))?)
}

/// Whether [`take`] gives exactly `bytes` bytes.
pub(crate) fn is_exact(bytes: usize) -> bool {
    bytes >= MIN_SHARED_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_sent_once_and_forgotten_when_its_buffer_is_freed() {
        let (mut lender, pool) = (Lender::default(), Pool::new());
        let first = take(&pool, 1).unwrap();
        let (loan, file) = lender.lend(&first, Term::Lasting).unwrap();
        assert!(file.is_some());
        drop(first);
        let again = take(&pool, 1).unwrap();
        assert!(lender.lend(&again, Term::Once).unwrap().1.is_none());

        drop((again, pool));
        let other = take(&Pool::new(), 1).unwrap();
        assert_eq!(lender.lend(&other, Term::Once).unwrap().0.forget, [loan.id]);
        assert!(lender.lend(&other, Term::Once).unwrap().1.is_some());
    }
}
