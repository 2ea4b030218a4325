"""One rank under torchrun, which trains until it is ended. Rank 0 logs the time of each step.

train_ddp.py ddp|floor|zero|fsdp MODEL MICRO_BATCHES_PER_RANK

The floor is the same loop with no communication. Its ranks do not wait for each other.
"""

import contextlib
import itertools
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import train_models


def main(side: str, name: str, micro_batches: int) -> None:
    make_model, make_batch, size = train_models.MODELS[name]
    rank = int(os.environ["RANK"])
    torch.manual_seed(0)
    model = make_model()
    optimizer = train_models.optimizer(model)
    train_models.note_gradient_bytes(model)
    dist.init_process_group("gloo")
    if side in ("ddp", "zero"):
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if side == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        own = {key: optimizer.defaults[key] for key in ("lr", "weight_decay", "fused")}
        optimizer = ZeroRedundancyOptimizer(model.parameters(), type(optimizer), **own)
    elif side == "fsdp":
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for part in (*(one for one in model.children() if list(one.parameters())), model):
            fully_shard(part, mesh=mesh)
        optimizer = train_models.optimizer(model)
    dist.barrier()
    torch.manual_seed(1 + rank)

    with Path("events.jsonl" if rank == 0 else os.devnull).open("w", buffering=1) as log:
        for step in itertools.count(1):
            for index in range(micro_batches):
                with contextlib.ExitStack() as stack:
                    if isinstance(model, DistributedDataParallel) and index + 1 < micro_batches:
                        stack.enter_context(model.no_sync())
                    loss = train_models.loss(model, make_batch(size))
                    (loss / micro_batches).backward()
            optimizer.step()
            optimizer.zero_grad()
            print(
                json.dumps({"event": "step_committed", "step": step, "time": time.time()}), file=log
            )


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
