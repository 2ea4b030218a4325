"""Whatever happens to a run, it ends as the reference does, or says why not."""

import os
import re
import signal
import time

import pytest
import torch
from safetensors.torch import load_file

from cluster import Cluster, train, until
from conftest import EVERYTHING, STEPS, notes

FAULTY = "--steps 5 --micro-batches 2 --micro-batch-size 2"


class Gate:
    """Lets a run of `everything` go only as far as it is told."""

    def __init__(self, folder):
        self._file = folder / "gate"
        self.open_to(1)

    def open_to(self, step):
        self._step = step
        self._file.write_text(str(step))

    def step_until(self, cluster, reached):
        while not reached():
            assert self._step < STEPS - 1, cluster.output
            self.open_to(self._step + 1)
            cluster.wait_for("step_committed", step=self._step)

    def step_until_full(self, cluster, workers):
        """Makes at least one step, and stops after one that all `workers` took part in."""
        first = self._step + 1

        def full():
            commits = cluster.events("step_committed", step=self._step, workers=workers)
            return self._step >= first and commits

        self.step_until(cluster, full)


def assert_same_result(cluster, reference):
    assert cluster.summary == reference.summary
    assert not cluster.events("replica_diverged")


def test_loaders_a_signal_to_every_process_and_a_resume_change_nothing(tmp_path, reference):
    gate = Gate(tmp_path)
    flags = f"{EVERYTHING} --workers 3 --min-workers 3 --loader-workers 2 --eval-every 4"
    with Cluster(tmp_path, "everything", flags) as first:
        gate.open_to(13)
        first.wait_for("step_committed", step=13)
        # As systemd and Slurm do.
        first.signal_all(signal.SIGTERM)
        gate.open_to(14)
        first.finish(75)
    [stopped] = first.events("run_stopped")
    assert stopped["checkpoint"] == stopped["step"] >= 13

    gate.open_to(STEPS)
    second = train(tmp_path, "everything", f"{EVERYTHING} --workers 2 --min-workers 2")
    assert second.events("checkpoint_restored", step=stopped["step"])
    assert_same_result(second, reference)

    heard = notes(second, "heard")
    assert [note["event"] for note in heard] == first.events()
    assert len({note["pid"] for note in heard}) == 2
    assert len(notes(second, "exports")) == 1


def test_kills_crashes_and_freezes_change_nothing(tmp_path, reference):
    gate = Gate(tmp_path)
    flags = f"{EVERYTHING} --workers 3 --heartbeat-timeout 2s --loader-workers 1 --check-every 1"
    with Cluster(tmp_path, "everything", flags) as cluster:
        pids = [cluster.wait_for("worker_joined", worker=worker)["pid"] for worker in range(3)]
        cluster.wait_for("step_committed", step=1)
        # Slow is not dead: this step takes three heartbeat timeouts.
        time.sleep(6)
        gate.step_until_full(cluster, 3)
        assert not cluster.events("worker_left")

        [python] = cluster.children(pids[0])
        orphans = {python, *cluster.children(python)}
        os.kill(pids[0], signal.SIGKILL)
        os.kill(cluster.children(pids[1])[0], signal.SIGSEGV)
        until("the orphans to die", lambda: not orphans & cluster.processes().keys())
        gate.step_until(cluster, lambda: cluster.events("worker_left", worker=1))
        assert "SIGSEGV" in cluster.events("worker_left", worker=1)[0]["reason"]
        # The replacements join during the warm-up.
        cluster.wait_for("worker_joined", worker=3)
        cluster.wait_for("worker_joined", worker=4)
        gate.step_until_full(cluster, 3)

        os.kill(pids[2], signal.SIGSTOP)
        assert "silent" in cluster.wait_for("worker_left", worker=2)["reason"]
        gate.step_until_full(cluster, 2)
        os.kill(pids[2], signal.SIGCONT)
        until("it to rejoin", lambda: len(cluster.events("worker_joined", worker=2)) == 2)
        gate.step_until_full(cluster, 3)
        gate.open_to(STEPS)
        cluster.finish()
    assert_same_result(cluster, reference)


def test_an_exception_arrives_with_its_traceback_after_bounded_retries(tmp_path):
    cluster = train(tmp_path, "faulty", f"{FAULTY} --set fault=raise --max-restarts 1", status=1)
    [failed] = cluster.events("run_failed")
    assert re.search(r'workloads\.py", line \d+, in loss\n +raise ZeroDiv', failed["cause"])
    assert "ZeroDivisionError: scripted at step 3" in cluster.output
    assert len(cluster.events("worker_joined")) == 2


def test_a_crash_of_a_loader_is_named(tmp_path):
    flags = f"{FAULTY} --set fault=loader --max-restarts 0 --loader-workers 2"
    cluster = train(tmp_path, "faulty", flags, status=1)
    assert re.search(r"loader process \d+ ended with signal 6", cluster.output)


def test_a_hang_ends_at_the_compute_timeout_and_the_log_shows_where(tmp_path):
    flags = f"{FAULTY} --set fault=hang --max-restarts 0 --compute-timeout 12s --loader-workers 1"
    cluster = train(tmp_path, "faulty", flags, status=1)
    assert re.search(r"of step 3.*--compute-timeout", cluster.output)
    assert re.search(r"line \d+ in loss", (cluster.dir / "logs/worker-0.log").read_text())


def test_a_detached_model_fails_at_the_first_step(tmp_path):
    cluster = train(tmp_path, "faulty", f"{FAULTY} --set fault=detached", status=1)
    assert "no parameter got a gradient in step 1" in cluster.output


def test_nan_stops_the_run_or_skips_its_step(tmp_path):
    flags = f"{FAULTY} --set fault=not-finite --checkpoint-every 1"
    stopped = train(tmp_path, "faulty", flags, status=1)
    assert "step 3 gave NaN or infinity on worker 0, with samples [8, 9]" in stopped.output

    skipped = train(tmp_path, "faulty", f"{flags} --on-non-finite skip")
    assert [event["step"] for event in skipped.events("step_skipped")] == [3]
    assert all(
        map(torch.all, map(torch.isfinite, load_file(skipped.dir / "model.safetensors").values()))
    )
    # That step also ran a nondeterministic kernel.
    assert skipped.summary["reproducible"] is False


@pytest.mark.namespaces
def test_it_needs_no_room_in_dev_shm_and_a_killed_launcher_leaves_nothing(tmp_path):
    script = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    flags = "--steps 1000000 --workers 2 --min-workers 2 --micro-batches 2 --loader-workers 1"
    with Cluster(tmp_path, "large", flags, wrapper=wrapper) as cluster:
        cluster.wait_for("step_committed", step=3, workers=2)
        assert not cluster.events("worker_left")
        cluster.process.kill()
        cluster.finish(-signal.SIGKILL)
