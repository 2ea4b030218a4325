"""The bridge on a real GPU. Several workers share the first one."""

import os
import signal

import pytest
import torch
from safetensors.torch import load_file

import strikes
from cluster import ROOT, Cluster, train
from conftest import EVERYTHING, STEPS
from test_faults import Gate, assert_same_result

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="torch finds no CUDA device")

ON_CUDA = f"{EVERYTHING} --device cuda --deterministic strict"
PLAIN = "--epochs 8 --micro-batches 2 --micro-batch-size 4"


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone"), "everything", ON_CUDA)


def test_a_gpu_trains_as_the_cpu_does(tmp_path_factory):
    cpu, gpu = (
        train(tmp_path_factory.mktemp(device), "plain", f"{PLAIN} --device {device}")
        for device in ("cpu", "cuda")
    )
    assert torch.cuda.get_device_name(0) in gpu.events("worker_probed")[0]["device"]
    weights = [load_file(run.dir / "model.safetensors") for run in (cpu, gpu)]
    torch.testing.assert_close(*weights, atol=1e-3, rtol=1e-3)


def test_a_kill_a_join_and_a_resume_change_nothing(tmp_path, alone):
    assert alone.summary["reproducible"] is True
    gate = Gate(tmp_path)
    flags = f"{ON_CUDA} --workers 3 --loader-workers 1 --check-every 1"
    with Cluster(tmp_path, "everything", flags) as first:
        pids = [first.wait_for("worker_joined", worker=worker)["pid"] for worker in range(3)]
        gate.step_until_full(first, 3)
        os.kill(pids[0], signal.SIGKILL)
        first.wait_for("worker_joined", worker=3)
        gate.step_until_full(first, 3)
        first.process.terminate()
        gate.open_to(STEPS - 1)
        first.finish(75)
    assert not first.events("replica_diverged")

    gate.open_to(STEPS)
    second = train(tmp_path, "everything", f"{ON_CUDA} --workers 2 --min-workers 2")
    assert second.events("checkpoint_restored")
    assert_same_result(second, alone)


def test_three_ranks_over_nccl_keep_the_bits_through_20_kills(tmp_path_factory):
    strikes.survive(tmp_path_factory, "nccl", "--device cuda", ["SIGKILL"], 20)


def test_bf16_has_the_same_bits_on_any_number_of_workers(tmp_path_factory, alone):
    one, three = (
        train(tmp_path_factory.mktemp("bf16"), "everything", f"{ON_CUDA} --precision bf16 {flags}")
        for flags in ("--workers 1", "--workers 3 --min-workers 3")
    )
    assert_same_result(three, one)
    assert one.summary["digest"] != alone.summary["digest"]


def test_a_sum_that_goes_through_the_host_has_the_bits_of_one_that_stays(tmp_path, alone):
    assert_same_result(train(tmp_path, "everything", f"{ON_CUDA} --exchange host"), alone)


@pytest.mark.parametrize("flags", ["--compile", "--compile --set length=9", "--accumulate 3"])
def test_compiled_code_and_chains_have_the_same_bits_on_1_and_3_workers(tmp_path_factory, flags):
    flags += " --device cuda --epochs 3 --micro-batches 7 --micro-batch-size 2"
    one, three = (
        train(tmp_path_factory.mktemp("run"), "ragged", f"{flags} --workers {n} --min-workers {n}")
        for n in (1, 3)
    )
    assert_same_result(three, one)
    assert one.summary["reproducible"] is True


def test_a_run_with_no_flags_takes_the_gpus_and_says_so(tmp_path):
    with Cluster(tmp_path, "plain", PLAIN, placement="") as cluster:
        cluster.finish()
    assert "training on cuda:" in cluster.output
    assert all(event["device"].startswith("cuda:") for event in cluster.events("worker_probed"))


def test_a_cpu_and_a_gpu_end_with_one_state(tmp_path):
    flags = f"{EVERYTHING} --device cpu,cuda --min-workers 2 --check-every 20"
    cluster = train(tmp_path, "everything", flags)
    assert cluster.events("mixed_devices")
    assert cluster.summary["reproducible"] is False
    assert cluster.events("replicas_checked", digest=cluster.summary["digest"], workers=2)


@pytest.mark.parametrize("flags", ["--device auto", "--device cuda --workers 2 --mode diloco"])
def test_the_small_example_learns(tmp_path, flags):
    cluster = train(
        tmp_path, f"{ROOT}/examples/pytorch/spirals.py:workload", f"--steps 300 {flags}"
    )
    assert cluster.events("worker_probed")[0]["device"].startswith("cuda:0")
    assert cluster.summary["evaluation"]["accuracy"] > 0.9


def test_running_out_of_memory_names_the_setting(tmp_path):
    flags = "--device cuda --steps 5 --max-restarts 0 --set fault=greedy"
    cluster = train(tmp_path, "faulty", flags, status=1)
    assert "out of memory with --micro-batch-size 16" in cluster.output
    assert cluster.events("checkpoint_saved", step=2)
