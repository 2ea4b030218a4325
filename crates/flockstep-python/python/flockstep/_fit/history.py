"""What a finished run has recorded."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flockstep._journal import Journal


@dataclass(frozen=True)
class History:
    run_dir: Path
    summary: dict[str, Any]
    """The run's `summary.json`."""
    steps: list[dict[str, float]] = field(repr=False)
    """For each step: `step`, `epoch`, `loss`, `lr`, `grad_norm`, the metrics and the logs."""
    evaluations: list[dict[str, float]] = field(repr=False)
    """For each evaluation: `step` and the metrics."""
    total_steps: int = field(repr=False)
    """The run's length, which it has not reached if it ended early."""

    @classmethod
    def read(cls, run_dir: Path) -> "History":
        """It covers all launches. Of a step that was made twice, it has the later."""
        steps, evaluations, total = dict[int, Any](), dict[int, Any](), 0
        for event in Journal(run_dir / "events.jsonl").news():
            step = event.get("step", 0)
            wild = {name: float(text) for name, text in event.get("not_finite", {}).items()}
            match event["event"]:
                case "training_started":
                    total = event["total_steps"]
                    evaluations = {at: row for at, row in evaluations.items() if at <= step}
                    steps = {at: row for at, row in steps.items() if at <= step}
                case "step_committed":
                    own = {name: event[name] for name in ("step", "epoch", "loss")}
                    steps[step] = event.get("metrics", {}) | wild | own
                case "step_logged" if step in steps:
                    steps[step] = event["values"] | wild | steps[step]
                case "evaluated":
                    evaluations[step] = event["metrics"] | wild | {"step": step}
        summary = json.loads((run_dir / "summary.json").read_text())
        return cls(run_dir, summary, list(steps.values()), list(evaluations.values()), total)

    def revision(self) -> dict[str, str]:
        return revision(self.run_dir)


def revision(run_dir: Path) -> dict[str, str]:
    """What the run's result depends on. It is empty until a worker has joined."""
    record = run_dir / "run.json"
    revisions = json.loads(record.read_text())["revisions"] if record.exists() else []
    return revisions[-1] if revisions else {}
