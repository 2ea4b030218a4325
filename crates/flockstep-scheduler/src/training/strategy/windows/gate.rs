//! Whether a window's report may be merged. It is a pure function.

use flockstep_core::window::{Dropped, WindowReport};

/// What the scheduler knows when a report comes.
#[derive(Debug, Clone, Copy)]
pub(super) struct Gate {
    /// The steps committed.
    pub(super) head: u64,
    /// The values in the model's layout.
    pub(super) elements: usize,
    pub(super) limit: AgeLimit,
    /// Whether the sender has stayed a current member since it got the lease.
    pub(super) in_good_standing: bool,
    /// Whether a report on the same lease has come before.
    pub(super) seen: bool,
}

/// The most merges that an update may be behind.
#[derive(Debug, Clone, Copy)]
pub(super) enum AgeLimit {
    /// Those that a round allows.
    Round(u64),
    /// Those of `--staleness`.
    Staleness(u64),
    None,
}

impl AgeLimit {
    pub(super) fn check(self, age: u64) -> Result<(), Dropped> {
        match self {
            Self::Round(limit) if age > limit => Err(Dropped::TooLate),
            Self::Staleness(limit) if age > limit => Err(Dropped::TooStale { age, limit }),
            _ => Ok(()),
        }
    }
}

impl Gate {
    pub(super) fn admit(&self, report: &WindowReport) -> Result<(), Dropped> {
        let (base, head) = (report.base, self.head);
        if self.seen {
            Err(Dropped::Duplicate)
        } else if !self.in_good_standing {
            Err(Dropped::Evicted)
        } else if base > head {
            Err(Dropped::FutureStep { base, head })
        } else if report.elements != self.elements {
            Err(Dropped::WrongShape { found: report.elements, expected: self.elements })
        } else if !report.norm.is_finite() || !report.measure.loss.is_finite() {
            Err(Dropped::NotFinite)
        } else {
            self.limit.check(head - base)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(change: fn(&mut Gate, &mut WindowReport)) -> Result<(), Dropped> {
        let limit = AgeLimit::Staleness(3);
        let mut gate = Gate { head: 10, elements: 4, limit, in_good_standing: true, seen: false };
        let mut report = WindowReport::default();
        (report.base, report.elements) = (7, 4);
        change(&mut gate, &mut report);
        gate.admit(&report)
    }

    #[test]
    fn each_fault_has_its_own_error_and_the_threshold_itself_passes() {
        assert_eq!(verdict(|_, _| {}), Ok(()));
        assert_eq!(verdict(|_, r| r.base = 6), Err(Dropped::TooStale { age: 4, limit: 3 }));
        assert_eq!(verdict(|_, r| r.base = 11), Err(Dropped::FutureStep { base: 11, head: 10 }));
        assert_eq!(
            verdict(|_, r| r.elements = 5),
            Err(Dropped::WrongShape { found: 5, expected: 4 })
        );
        assert_eq!(verdict(|_, r| r.norm = f64::NAN), Err(Dropped::NotFinite));
        assert_eq!(verdict(|_, r| r.measure.loss = f64::INFINITY), Err(Dropped::NotFinite));
        assert_eq!(verdict(|gate, _| gate.seen = true), Err(Dropped::Duplicate));
        assert_eq!(verdict(|gate, _| gate.in_good_standing = false), Err(Dropped::Evicted));
        assert_eq!(verdict(|gate, _| gate.limit = AgeLimit::Round(2)), Err(Dropped::TooLate));
    }
}
