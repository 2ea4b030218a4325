"""The exchange from device to device, over Gloo."""

import contextlib
import os
import statistics
import subprocess

import pytest
import torch
from safetensors.torch import load_file

import strikes
from cluster import BINARY, HERE, Cluster, ranks, train
from conftest import EVERYTHING, STEPS, notes
from flockstep._worker.groups.sums import Sums
from flockstep._worker.packing import Packing
from lagging import Lagging
from test_faults import assert_same_result


def on(folder, workers, flags=""):
    flags = f"{EVERYTHING} --workers {workers} --min-workers {workers} --exchange gloo {flags}"
    return train(folder, strikes.WORKLOAD, flags)


def forms(cluster):
    return [(event["form"], event["reason"]) for event in cluster.events("exchange_chosen")]


def reductions(cluster):
    return (
        len(notes(cluster, "reductions")) if (cluster.folder / "reductions.jsonl").exists() else 0
    )


def usual_sums_beyond_subtrees(cluster):
    leased = [note for note in notes(cluster, "reductions") if note["subtrees"]]
    return statistics.mode(note["sums"] - note["subtrees"] for note in leased)


@pytest.mark.parametrize("workers", [2, 3, 4, 5])
def test_a_group_has_the_bits_of_a_lone_worker(tmp_path, reference, workers):
    cluster = on(tmp_path, workers)
    assert_same_result(cluster, reference)
    assert forms(cluster)[:2] == [("host", "until gloo is ready"), ("gloo", "--exchange gloo")]
    assert reductions(cluster) >= workers
    assert "gloo (--exchange gloo)" in cluster.output
    assert usual_sums_beyond_subtrees(cluster) == 1


def test_so_does_one_with_a_spare_worker_that_sums_in_place(tmp_path_factory):
    alone, three = (on(tmp_path_factory.mktemp("run"), n, "--accumulate 3") for n in (1, 3))
    assert forms(alone) == [("alone", "the run has one worker")]
    assert_same_result(three, alone)
    assert three.events("spare_workers")
    assert usual_sums_beyond_subtrees(three) == 0


def on_hosts(folder, hosts, flags):
    """Launches a rank on each of these loopback addresses, and returns rank 0."""
    flags = f"{EVERYTHING} --min-workers {len(hosts)} --exchange gloo {flags}"
    with contextlib.ExitStack() as stack:
        launched = [
            stack.enter_context(
                Cluster(folder, strikes.WORKLOAD, f"{flags} {own}", command="launch", wrapper=rank)
            )
            for rank, own in ranks(hosts)
        ]
        first, *_ = (cluster.finish() for cluster in launched)
        return first


def test_under_tls_a_group_spans_hosts_only_if_that_is_allowed(tmp_path_factory, reference):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    subprocess.run([BINARY, "credentials", keys], check=True)
    closed = on_hosts(tmp_path_factory.mktemp("closed"), [1, 2], f"--credentials {keys}")
    [(form, reason)] = forms(closed)
    assert form == "host"
    assert "--exchange-without-tls" in reason

    flags = f"--credentials {keys} --exchange-without-tls"
    allowed = on_hosts(tmp_path_factory.mktemp("allowed"), [1, 2, 1, 2], flags)
    assert reductions(allowed)
    assert_same_result(allowed, reference)


def test_kills_and_freezes_in_every_phase_change_nothing_and_leak_nothing(tmp_path_factory):
    count = int(os.environ.get("TEST_STRIKES", len(strikes.PHASES)))
    strikes.survive(tmp_path_factory, "gloo", "", ["SIGKILL", "SIGSTOP"], count)


def test_a_group_whose_sum_differs_is_never_used(tmp_path, reference):
    cluster = on(tmp_path, 2, "--set miscopy=true")
    assert_same_result(cluster, reference)
    assert [form for form, _ in forms(cluster)] == ["host", "host"]
    assert "its sum differs from the host's" in cluster.output


def test_a_group_that_cannot_form_says_why_and_is_not_tried_again(tmp_path, reference, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    cluster = on(tmp_path, 2)
    assert_same_result(cluster, reference)
    [_, (form, reason)] = forms(cluster)
    assert form == "host"
    assert "absent0" in reason
    assert len(notes(cluster, "joins")) == 2


def test_a_device_with_no_room_for_a_group_goes_on_through_the_host(tmp_path, reference):
    cluster = on(tmp_path, 2, "--set tight=true")
    assert_same_result(cluster, reference)
    assert not cluster.events("worker_left")
    assert "no memory to spare for a group" in forms(cluster)[-1][1]


def test_buckets_are_added_up_during_the_backward_pass_and_bf16_halves_them(tmp_path):
    # Buckets leave only in a worker's last pass, and one worker might be given both of two.
    flags = "--steps 100 --micro-batches 1 --workers 2 --min-workers 2 --exchange gloo"
    cluster = train(tmp_path, f"{HERE / 'grouped.py'}:layers", f"{flags} --compression bf16")
    assert {note["overlapped"] for note in notes(cluster, "overlaps")} == {True}
    sent = notes(cluster, "sent")
    assert sum(it["bytes"] for it in sent) < 2.01 * sum(it["values"] for it in sent)


@pytest.mark.parametrize("compression", ["bf16", "f16"])
def test_compressed_sums_are_near_the_exact_ones(tmp_path, reference, compression):
    cluster = on(tmp_path, 2, f"--compression {compression}")
    assert reductions(cluster)
    assert cluster.events("replicas_checked", step=STEPS, workers=2)
    assert not cluster.events("replica_diverged")
    assert cluster.summary["reproducible"] is False
    ours, exact = (load_file(run.dir / "model.safetensors") for run in (cluster, reference))
    torch.testing.assert_close(ours["body.weight"], exact["body.weight"], atol=0.05, rtol=0)


def test_on_a_gpu_a_subtree_gives_its_memory_back_for_the_update():
    packing = Packing([torch.Size([3, 5])], 1)
    sums = Sums(Lagging(torch.device("cpu")), packing)
    sums.in_group = True
    first = sums.get_or_make("first")
    sums.forget(["first"], before_update=True)
    assert first.values.untyped_storage().size() == 0
    assert sums.get_or_make("second") is first
    first.send(packing.buckets[0], [torch.ones(3, 5)])
    assert first.values[:15].tolist() == [1.0] * 15
