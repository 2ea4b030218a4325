//! An event's named numbers in JSON, which has no NaN and no infinity.
//!
//! The finite ones are an object of numbers, so a reader may add them up or plot them unchecked. Any
//! others are beside it in `not_finite`, as `"NaN"`, `"inf"` or `"-inf"`.

use std::collections::BTreeMap;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

type Figures = BTreeMap<String, f64>;

/// An event has either `metrics` or `values`.
#[derive(Serialize, Deserialize)]
struct Written {
    #[serde(skip_serializing_if = "Option::is_none")]
    metrics: Option<Figures>,
    #[serde(skip_serializing_if = "Option::is_none")]
    values: Option<Figures>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    not_finite: BTreeMap<String, String>,
}

impl Written {
    fn new(figures: &Figures) -> Self {
        let (finite, others): (Figures, Figures) =
            figures.clone().into_iter().partition(|(_, value)| value.is_finite());
        let not_finite = others.into_iter().map(|(name, it)| (name, it.to_string())).collect();
        Self { metrics: Some(finite), values: None, not_finite }
    }
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Figures, D::Error> {
    let Written { metrics, values, not_finite } = Written::deserialize(from)?;
    let mut figures = metrics.or(values).unwrap_or_default();
    for (name, text) in not_finite {
        figures.insert(name, text.parse().map_err(D::Error::custom)?);
    }
    Ok(figures)
}

/// The finite ones are `metrics`.
pub(super) mod metrics {
    pub(crate) use super::deserialize;
    use super::*;

    pub(crate) fn serialize<S: Serializer>(figures: &Figures, to: S) -> Result<S::Ok, S::Error> {
        Written::new(figures).serialize(to)
    }
}

/// The finite ones are `metrics`, which is left out if there are none.
pub(super) mod optional_metrics {
    pub(crate) use super::deserialize;
    use super::*;

    pub(crate) fn serialize<S: Serializer>(figures: &Figures, to: S) -> Result<S::Ok, S::Error> {
        let written = Written::new(figures);
        Written { metrics: written.metrics.filter(|it| !it.is_empty()), ..written }.serialize(to)
    }
}

/// The finite ones are `values`.
pub(super) mod values {
    pub(crate) use super::deserialize;
    use super::*;

    pub(crate) fn serialize<S: Serializer>(figures: &Figures, to: S) -> Result<S::Ok, S::Error> {
        let written = Written::new(figures);
        Written { metrics: None, values: written.metrics, ..written }.serialize(to)
    }
}
