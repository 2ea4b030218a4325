//! Artifacts as a table, or as JSON.

use flockstep_checkpoint::{Artifact, ArtifactId, Store};
use flockstep_core::message::checkpoint::Descriptor;
use flockstep_launch::wording::{columns, number};
use flockstep_run::Error;
use indicatif::BinaryBytes;
use serde_json::{Value, json};

use crate::tool;

/// Prints `artifacts`. Those with no damage are in the state `sound`.
pub(super) fn print(
    store: &Store,
    artifacts: &[Artifact],
    best: Option<ArtifactId>,
    sound: &str,
    json: bool,
) -> Result<(), Error> {
    let state = |artifact: &Artifact| if artifact.damage.is_empty() { sound } else { "damaged" };
    if json {
        return artifacts
            .iter()
            .try_for_each(|artifact| tool::print(to_json(artifact, best, state(artifact))));
    }
    if artifacts.is_empty() {
        return tool::print(format_args!("{} has no checkpoint", store.location()));
    }
    let titles =
        ["id", "kind", "step", "epoch", "head", "workers", "size", "pinned", "state", "metrics"];
    let mut rows = vec![titles.map(String::from)];
    rows.extend(artifacts.iter().map(|artifact| to_row(artifact, state(artifact))));
    let mut lines = vec![format!("in {}:", store.location())];
    lines.extend(columns(&rows));
    lines.extend(best.map(|best| format!("the best is {best}")));
    for Artifact { id, damage, .. } in artifacts {
        lines.extend(damage.iter().map(|damage| format!("{id}: {damage}")));
    }
    tool::print(lines.join("\n"))
}

fn to_row(artifact: &Artifact, state: &str) -> [String; 10] {
    let Artifact { id, descriptor, pinned, bytes, .. } = artifact;
    let told = |cell: fn(&Descriptor) -> String| descriptor.as_ref().map_or("?".into(), cell);
    let metrics = descriptor.iter().flat_map(|told| &told.metrics);
    [
        id.to_string(),
        id.kind.to_string(),
        id.step.to_string(),
        told(|told| told.head.position.epoch.to_string()),
        told(|told| format!("{:.12}", told.head.chain)),
        told(|told| told.workers.len().to_string()),
        BinaryBytes(*bytes).to_string(),
        if *pinned { "yes" } else { "no" }.into(),
        state.into(),
        Vec::from_iter(metrics.map(|(name, &value)| format!("{name} {}", number(value))))
            .join(", "),
    ]
}

/// Scripts depend on these keys, so they are spelled here and not taken from a type.
fn to_json(artifact: &Artifact, best: Option<ArtifactId>, state: &str) -> Value {
    let Artifact { id, path, descriptor, base_head, pinned, bytes, damage, .. } = artifact;
    let told = descriptor.as_ref();
    json!({
        "id": id.to_string(), "kind": id.kind.to_string(), "step": id.step, "path": path,
        "epoch": told.map(|told| told.head.position.epoch),
        "head": told.map(|told| told.head.chain), "digest": told.map(|told| told.digest),
        "base": id.base().map(|base| base.to_string()), "base_head": base_head,
        "workers": told.map(|told| &told.workers), "metrics": told.map(|told| &told.metrics),
        "revision": told.map(|told| &told.revision),
        "best": Some(*id) == best, "pinned": pinned, "bytes": bytes, "state": state, "damage": damage,
    })
}
