//! Taking a run back. That is recorded as a patch, so whoever has the patches can tell which states
//! are abandoned, which steps' data is left out, and which devices are kept out.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::patch::{Patch, Patches, Settings};
use crate::{Head, Round};

/// The key whose value is the round from which on all later steps are made anew, as `TERM.ATTEMPT`.
const WENT_BACK: &str = "went-back";
/// The key of the [`Steps`] whose data is left out.
const SKIPPED: &str = "skip-steps";
/// The key of a device that is kept out of the run.
pub const EVICTED: &str = "evicted-device";

/// Some steps in a row, spelled `FIRST..LAST`. Both are among them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Steps(pub u64, pub u64);

impl FromStr for Steps {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (first, last) = text.split_once("..").unwrap_or((text, text));
        let steps = first.parse().ok().zip(last.parse().ok()).filter(|(first, last)| first <= last);
        let expected = "expected a step, or the first and the last of some, such as 120..125";
        steps.map(|(first, last)| Self(first, last)).ok_or(expected)
    }
}

impl fmt::Display for Steps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}..{}", self.0, self.1)
    }
}

/// A run is to forget all that came after step `to`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rewind {
    /// The last step that stands.
    pub to: u64,
    /// The steps that are to train on nothing this time.
    pub skip: Option<Steps>,
}

impl Rewind {
    /// Says what is wrong with it, for a run that has `reached` one step and ends with the `last`.
    pub fn check(self, reached: u64, last: u64) -> Result<(), String> {
        let to = self.to;
        match self.skip {
            _ if to > reached => {
                Err(format!("--to is {to}, but the run is only at step {reached}"))
            }
            Some(Steps(first, _)) if first <= to => {
                Err(format!("--skip starts at step {first}, so --to must be before that"))
            }
            Some(Steps(_, end)) if end > last => {
                Err(format!("--skip ends at step {end}, but the run at {last}"))
            }
            _ => Ok(()),
        }
    }

    /// Its record. It abandons the commits that were made before `round`.
    pub fn patch(self, round: Round) -> Patch {
        let mut settings =
            Settings::from([(WENT_BACK.into(), format!("{}.{}", round.term, round.attempt))]);
        settings.extend(self.skip.map(|steps| (SKIPPED.into(), steps.to_string())));
        Patch::new(self.to, settings, None)
    }
}

/// What a store has done about the checkpoints that a run has abandoned.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetAside {
    /// The steps of those that it has just set aside.
    pub kept: Vec<u64>,
    /// The step of the newest checkpoint that is left.
    pub latest: Option<u64>,
}

impl Patches {
    fn values<'a>(&'a self, key: &'a str) -> impl Iterator<Item = (u64, &'a str)> {
        self.iter().filter_map(move |patch| Some((patch.step, patch.settings.get(key)?.as_str())))
    }

    /// Whether the run has ever gone back for good.
    pub fn go_back(&self) -> bool {
        self.values(WENT_BACK).next().is_some()
    }

    /// Whether the run has gone back from `head`, or from a history that led there.
    pub fn abandon(&self, head: &Head) -> bool {
        let round = |text: &str| {
            let (term, attempt) = text.split_once('.')?;
            term.parse::<u64>().ok().zip(attempt.parse::<u64>().ok())
        };
        self.values(WENT_BACK)
            .any(|(to, text)| head.step > to && Some((head.term, head.attempt)) < round(text))
    }

    /// The steps whose data is left out.
    pub fn skipped(&self) -> impl Iterator<Item = Steps> {
        self.values(SKIPPED).filter_map(|(_, text)| text.parse().ok())
    }

    /// Whether the commit after `step` is a step over the data.
    pub fn trains_after(&self, step: u64) -> bool {
        let has_next = |Steps(first, last)| (first..=last).contains(&(step + 1));
        !self.switches_after(step) && !self.skipped().any(has_next)
    }

    /// The devices that are kept out.
    pub fn evicted(&self) -> impl Iterator<Item = &str> {
        self.values(EVICTED).map(|(_, device)| device)
    }

    /// Those of these patches that are `wanted`, given whether each keeps a device out.
    #[must_use]
    pub fn filter(&self, wanted: impl Fn(&Patch, bool) -> bool) -> Self {
        let kept = self.iter().filter(|patch| wanted(patch, patch.settings.contains_key(EVICTED)));
        kept.fold(Self::default(), |all, patch| all.with(patch.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_later_steps_that_were_made_before_are_abandoned() {
        let rewind = Rewind { to: 5, skip: "7..8".parse().ok() };
        let patches =
            Patches::default().with(rewind.patch(Round { term: 2, attempt: 9, step: 20 }));
        let abandon =
            |(step, term, attempt)| patches.abandon(&Head { step, term, attempt, ..Head::START });
        assert_eq!([(6, 1, 10), (6, 2, 8)].map(abandon), [true; 2]);
        assert_eq!([(5, 1, 1), (6, 2, 10), (6, 3, 1)].map(abandon), [false; 3]);
        assert_eq!([5, 6, 7, 8].map(|step| patches.trains_after(step)), [true, false, false, true]);
    }

    #[test]
    fn steps_are_one_or_a_range() {
        assert_eq!("4".parse(), Ok(Steps(4, 4)));
        assert!(
            ["", "5..4", "..4", "4..", "4-5", "4..=5"]
                .iter()
                .all(|it| it.parse::<Steps>().is_err())
        );
    }
}
