"""Whole runs whose gradients stay on the device, go through the host, or change between the two."""

import os
import signal

import pytest
import torch

from cluster import Cluster, train
from conftest import EVERYTHING, STEPS
from test_faults import FAULTY, Gate, assert_same_result

RAGGED = "--epochs 2 --micro-batches 3 --micro-batch-size 3"


def test_a_lone_worker_that_exports_has_the_bits_of_one_that_does_not(tmp_path, reference):
    cluster = train(tmp_path, "everything", f"{EVERYTHING} --workers 1 --exchange host")
    assert_same_result(cluster, reference)


def test_accumulated_leaves_keep_their_bits_through_a_kill_and_a_join(tmp_path_factory, reference):
    flags, folder = f"{EVERYTHING} --accumulate 3", tmp_path_factory.mktemp("rough")
    alone = train(tmp_path_factory.mktemp("alone"), "everything", f"{flags} --workers 1")
    assert alone.summary["loss"] == pytest.approx(reference.summary["loss"], rel=0.05)
    assert alone.summary["digest"] != reference.summary["digest"]

    gate = Gate(folder)
    with Cluster(folder, "everything", f"{flags} --workers 2") as cluster:
        pid = cluster.wait_for("worker_joined", worker=0)["pid"]
        cluster.wait_for("worker_joined", worker=1)
        gate.step_until_full(cluster, 2)
        os.kill(pid, signal.SIGKILL)
        gate.step_until_full(cluster, 1)
        cluster.wait_for("worker_joined", worker=2)
        gate.step_until_full(cluster, 2)
        gate.open_to(STEPS)
        cluster.finish()
    assert_same_result(cluster, alone)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="compiled code needs torch 2.10")
@pytest.mark.parametrize("how", ["--compile", "--set own=true"])
def test_compiled_code_has_the_same_bits_whichever_shapes_a_worker_meets(tmp_path_factory, how):
    # Compiling takes longer than this, at least the first time.
    flags = f"{RAGGED} {how} --compute-timeout 15s"
    one, two = (
        train(tmp_path_factory.mktemp("run"), "ragged", f"{flags} --workers {n} --min-workers {n}")
        for n in (1, 2)
    )
    assert_same_result(two, one)
    assert one.summary["reproducible"] is True
    assert not two.events("worker_left")


def test_a_lone_worker_that_runs_out_of_memory_saves_and_says_what_to_lower(tmp_path):
    cluster = train(tmp_path, "faulty", f"{FAULTY} --set fault=greedy --max-restarts 1", status=1)
    [failed] = cluster.events("run_failed")
    assert "out of memory with --micro-batch-size 2: lower it" in failed["cause"]
    assert [event["step"] for event in cluster.events("checkpoint_saved")] == [2]
    assert [event["step"] for event in cluster.events("step_committed")] == [1, 2]
