"""A model whose optimizer is most of its memory, in workers that each have a memory cap."""

import contextlib
import os
from pathlib import Path

import torch
from torch import nn

import flockstep
from cluster import kill_this_worker_once, until

WIDTH, LAYERS = 512, 64
# For each parameter, the optimizer has 16 bytes, of which one in five workers holds 6.4.
CAP = 29 * LAYERS * WIDTH * WIDTH


def own_group():
    """This process's control group for memory, and the name of the file that has a limit."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    paths = {kind: path[1:] for _, kind, path in lines}
    if "memory" in paths:
        return Path("/sys/fs/cgroup/memory", paths["memory"]), "memory.limit_in_bytes"
    return Path("/sys/fs/cgroup", paths[""]), "memory.max"


@contextlib.contextmanager
def groups():
    """A group in which each worker may make its own."""
    parent, limit = own_group()
    group = parent / f"flockstep-{os.getpid()}"
    group.mkdir()
    try:
        if limit == "memory.max":
            (group / "cgroup.subtree_control").write_text("+memory")
        yield group
    finally:
        for own in [*filter(Path.is_dir, group.iterdir()), group]:
            until("the workers to end", lambda own=own: not (own / "cgroup.procs").read_text())
            own.rmdir()


def enter(parent):
    """What was in use before, such as torch's libraries, is not charged to the new group."""
    (group := parent / str(os.getpid())).mkdir()
    (group / own_group()[1]).write_text(str(CAP))
    for pid in (os.getppid(), os.getpid()):
        (group / "cgroup.procs").write_text(str(pid))


def workload(config):
    group, trap = config.operational("group", ""), config.operational("trap", 0)
    if group and b"\0worker\0" in Path(f"/proc/{os.getppid()}/cmdline").read_bytes():
        enter(Path(group))

    def loss(model, batch):
        if flockstep.context().step == trap:
            kill_this_worker_once()
        return (model(batch[0]) - batch[0]).square().mean()

    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    for weight in model.parameters():
        nn.init.xavier_normal_(weight)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, amsgrad=True, fused=True)
    data = torch.utils.data.TensorDataset(torch.randn(64, WIDTH))
    return flockstep.Workload(model=model, optimizer=optimizer, train=data, loss=loss)
