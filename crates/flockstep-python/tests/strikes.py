"""Kills and freezes the workers of `grouped.py` in every phase of a collective."""

import itertools
import os
import signal
from pathlib import Path

from cluster import HERE, Cluster, until
from conftest import notes

WORKLOAD = f"{HERE / 'grouped.py'}:everything"
PHASES = ["scattering", "connecting", "adding", "publishing", "gathering", "trial", "start", "end"]
ENDLESS = "--steps 1000000 --micro-batches 5 --micro-batch-size 2 --max-restarts 1000"
CHECK_EVERY, WORKERS = 10, 3


def usage(pid):
    """The descriptors, the threads and the MiB of a process."""
    status = Path(f"/proc/{pid}/status").read_text()
    kibibytes = int(status.partition("RssAnon:")[2].split()[0])
    return *(len(os.listdir(f"/proc/{pid}/{kind}")) for kind in ("fd", "task")), kibibytes / 1024


class Arena:
    """A run that makes steps only while something is awaited. Its first worker is never harmed."""

    def __init__(self, cluster, form):
        self._cluster, self._form, self.step = cluster, form, 1
        self._spared = cluster.wait_for("worker_joined", worker=0)["pid"]

    def train_until(self, what, reached):
        def advance():
            assert self._cluster.process.poll() is None, self._cluster.output
            if self._cluster.events("step_committed", step=self.step):
                if found := reached():
                    return found
                self.step += 1
                (self._cluster.folder / "gate").write_text(str(self.step))
            return None

        return until(what, advance)

    def settle(self):
        """Trains until all workers share a group, and returns what the spared one uses."""

        def all_in_group():
            [latest] = self._cluster.events("exchange_chosen")[-1:] or [{"form": None}]
            commits = self._cluster.events("step_committed", workers=WORKERS)
            return latest["form"] == self._form and any(
                commit["step"] == self.step >= latest["step"] + 3 for commit in commits
            )

        self.train_until("a group of all", all_in_group)
        return self.used()

    def used(self):
        return [usage(pid) for pid in (self._spared, *self._cluster.children(self._spared))]

    def strike(self, phase, name):
        """After any strike a new group forms, so even the phases of its forming will come."""
        cluster, folder = self._cluster, self._cluster.folder
        joins = len(cluster.events("worker_joined"))
        (folder / "order").write_text(f"{phase} {name} {self._spared}")
        (folder / "order").rename(folder / "strike")
        [struck] = self.train_until(f"{name} in {phase}", lambda: list(folder.glob("struck-*")))
        struck.unlink()
        if name == "SIGSTOP":
            pid = int(struck.name.partition("-")[2])
            worker = cluster.events("worker_joined", pid=pid)[0]["worker"]
            joined = len(cluster.events("worker_joined", worker=worker))
            until(
                "it to leave", lambda: len(cluster.events("worker_left", worker=worker)) >= joined
            )
            for frozen in (*cluster.children(pid), pid):
                os.kill(frozen, signal.SIGCONT)
        until("a worker to join", lambda: len(cluster.events("worker_joined")) > joins)

    def digest(self):
        self.train_until("a check", lambda: self.step % CHECK_EVERY == 0)
        return self._cluster.wait_for("replicas_checked", step=self.step)["digest"]


def survive(folders, form, flags, signals, strikes):
    """Requires the digest of a lone worker after all `strikes`, and no leak in a survivor."""
    rough, calm = folders.mktemp("rough"), folders.mktemp("calm")
    flags = f"{ENDLESS} {flags} --check-every {CHECK_EVERY}"
    (rough / "gate").write_text("1")
    workers = f"--workers {WORKERS} --exchange {form}"
    workers += " --heartbeat-timeout 3s" * ("SIGSTOP" in signals)
    with Cluster(rough, WORKLOAD, f"{flags} {workers}") as cluster:
        arena = Arena(cluster, form)
        cluster.wait_for("worker_joined", worker=WORKERS - 1)
        before = arena.settle()
        for number, phase in zip(range(strikes), itertools.cycle(PHASES)):
            # Each phase has each signal in turn.
            arena.strike(phase, signals[(number + number // len(PHASES)) % len(signals)])
        arena.settle()
        digest = arena.digest()
        # NCCL keeps some sockets, and may keep a thread, for a peer that dies while it connects.
        sockets, threads = (5 * strikes, -(-strikes // len(PHASES))) if form == "nccl" else (0, 0)

        def is_flat():
            pairs = zip(before, arena.used(), strict=True)
            return all(n[0] <= o[0] + 8 + sockets and n[1] <= o[1] + threads for o, n in pairs)

        until(f"the descriptors and threads to be as few as {before}", is_flat)
        after = arena.used()
        print(f"(descriptors, threads, MiB) before: {before}, and after: {after}")
    # No worker has piled up sums on its device.
    assert all(
        note["sums"] <= note["subtrees"] + 1 for note in notes(cluster, "reductions")[-WORKERS:]
    )
    assert not cluster.events("replica_diverged")
    assert not cluster.events("worker_left", worker=0)
    assert not cluster.events("checkpoint_restored")

    (calm / "gate").write_text(str(arena.step))
    with Cluster(calm, WORKLOAD, flags) as alone:
        assert alone.wait_for("replicas_checked", step=arena.step)["digest"] == digest
    # NCCL also keeps some 4 MiB of each group that it aborts.
    growth = 64 + 4 * strikes * (form == "nccl")
    assert all(new[2] < old[2] + growth for old, new in zip(before, after, strict=True))
