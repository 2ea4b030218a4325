"""What the data benchmark trains: a workload, and the same in a plain loop over a peer's reader.

    data_sides.py datasets|streaming FOLDER

A peer journals its steps as Flockstep does. The model is so small that reading is the work.
"""

import itertools
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import flockstep
from flockstep import data

STEP = 1024


def collate(rows: list[dict[str, Any]]) -> Tensor:
    return torch.tensor([[len(row["text"]) / 1000, row["label"]] for row in rows])


def loss(model: torch.nn.Module, batch: Tensor) -> Any:
    return (model(batch[:, :1]) - batch[:, 1:]).square().mean()


def parts() -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    model = torch.nn.Linear(1, 1)
    return model, torch.optim.SGD(model.parameters(), 1e-3)


def stream(folder: Path) -> Any:
    import datasets

    files = sorted(map(str, folder.glob("0*")))
    kind = "parquet" if files[0].endswith("parquet") else "json"
    return datasets.load_dataset(kind, data_files=files, streaming=True, split="train")


def workload(config: flockstep.Config) -> flockstep.Workload:
    kind, location = config.get("kind", "jsonl"), os.environ["DATA"]
    formats = {"jsonl": data.JsonLines(), "parquet": data.Parquet(), "registered": None}
    cache = data.Cache(cap=int(cap)) if (cap := os.environ.get("CAP")) else None
    if kind == "stream":
        train = stream(Path(location))
    else:
        train = data.Sharded(location, formats[kind], cache=cache)
    model, optimizer = parts()
    return flockstep.Workload(
        model=model, optimizer=optimizer, train=train, collate=collate, loss=loss
    )


def main(peer: str, folder: str) -> None:
    if peer == "datasets":
        rows = stream(Path(folder)).shuffle(seed=0)
    else:
        import streaming

        # With less, its threads look ahead all the time, and take most of the interpreter's.
        ahead = {"predownload": 10**9}
        rows = streaming.StreamingDataset(local=folder, shuffle=True, batch_size=STEP, **ahead)
    loader = torch.utils.data.DataLoader(rows, STEP, collate_fn=collate)
    model, optimizer = parts()
    with open("events.jsonl", "w", buffering=1) as journal:
        for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
            loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            print(json.dumps({"event": "step_committed", "time": time.time()}), file=journal)


if __name__ == "__main__":
    main(*sys.argv[1:])
