"""Decisions from metrics, gathered metrics, several optimizers and contrastive losses."""

import copy
import itertools
import json
import signal

import pytest
import torch
from safetensors.torch import load_file

import loops
from cluster import HERE, Cluster, train
from flockstep._worker.feed.source import Order
from flockstep._worker.slots import Place
from local import Local, assert_same, build

SIZE = 16
STEP = "--micro-batches 4 --micro-batch-size 4"
PATIENT = f"{STEP} --epochs 100 --eval-every epoch --keep-best min:loss --patience 6"


def target(name):
    return f"{HERE / 'loops.py'}:{name}"


def logged(cluster, name):
    return {event["step"]: event["values"][name] for event in cluster.events("step_logged")}


def weights(cluster):
    return load_file(cluster.dir / "model.safetensors")


@pytest.fixture(scope="module")
def patient(tmp_path_factory):
    return train(tmp_path_factory.mktemp("patient"), target("deciding"), PATIENT)


def test_a_plateau_early_stopping_and_the_best_model_are_those_of_a_plain_loop(patient):
    workload = build(loops.deciding).workload
    model, held_out = workload.model, workload.validation.tensors
    steps, rates, norms, scores, losses, best = (
        loops.plain_steps(workload, SIZE),
        [],
        [],
        [],
        [],
        None,
    )
    while len(losses) - 1 - losses.index(min(losses)) < 6 if losses else True:
        rates += [workload.optimizer.param_groups[0]["lr"]] * 3
        norms += itertools.islice(steps, 3)
        with torch.no_grad():
            logits = model(held_out[0])
        losses.append(torch.nn.functional.cross_entropy(logits, held_out[1]).item())
        scores.append(loops.f1(logits.argmax(1), held_out[1]).item())
        best = copy.deepcopy(model.state_dict()) if losses[-1] == min(losses) else best
        workload.lr_scheduler.step(losses[-1])

    summary, best_step = patient.summary, 3 * (1 + losses.index(min(losses)))
    assert (summary["steps"], summary["best"]["step"]) == (len(rates), best_step)
    assert "loss has not improved" in summary["stopped_early"]
    assert len(set(rates)) > 1
    assert list(logged(patient, "lr").values()) == rates
    assert list(logged(patient, "grad_norm").values()) == pytest.approx(norms, rel=1e-3)
    assert list(logged(patient, "seen").values()) == [step // 3 for step in range(len(rates))]
    evaluations = [event["metrics"] for event in patient.events("evaluated")]
    assert [metrics["f1"] for metrics in evaluations] == pytest.approx(scores)
    assert {(metrics["rows"], metrics["aligned"]) for metrics in evaluations} == {(203, 1)}
    for final in (weights(patient), torch.load(patient.dir / "export/model.pt")):
        torch.testing.assert_close(final, dict(best), atol=1e-5, rtol=0)
    listed = map(json.loads, patient.tool("checkpoint list", "--json").splitlines())
    assert [artifact["step"] for artifact in listed if artifact["best"]] == [best_step]


def test_no_kill_and_no_resume_changes_a_decision(patient, tmp_path):
    flags = f"{PATIENT} --workers 3 --min-workers 3 --set trap=6"
    with Cluster(tmp_path, target("deciding"), flags) as first:
        first.wait_for("worker_left")
        first.process.send_signal(signal.SIGTERM)
        first.finish(75)
    for _ in range(2):
        again = train(tmp_path, target("deciding"), f"{PATIENT} --workers 2")
        assert again.summary == patient.summary
        torch.testing.assert_close(weights(again), weights(patient), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--eval-every 10s", "acts on evaluations"),
        ("--eval-every 2 --set metric=f2", "no metric is called f2 (there are aligned, count, f1"),
    ],
)
def test_a_schedule_that_cannot_get_its_metric_is_refused(tmp_path, flags, words):
    assert words in train(tmp_path, target("deciding"), f"{STEP} {flags}", status=2).output


def test_a_workload_ends_its_own_run_and_a_resume_trains_no_further(tmp_path):
    first = train(tmp_path, target("stopping"), f"{STEP} --steps 50 --workers 2 --min-workers 2")
    assert list(logged(first, "total").values()) == [16, 32, 40, 56, 72, 80, 96, 112]
    assert [step for step, ends in logged(first, "ends_epoch").items() if ends] == [3, 6]
    summary = first.summary
    assert (summary["steps"], summary["stopped_early"]) == (8, "it has seen 100 samples")
    assert train(tmp_path, target("stopping"), f"{STEP} --steps 60").summary == summary


@pytest.mark.parametrize(
    ("name", "tolerance"),
    # Muon works in bf16, which makes more of a rounding.
    [("two_optimizers", 2e-3), ("gan", 1e-5), ("contrastive", 1e-5)],
)
def test_three_workers_make_the_steps_of_a_plain_loop_on_large_batches(tmp_path, name, tolerance):
    cluster = train(tmp_path, target(name), f"{STEP} --steps 12 --workers 3 --min-workers 3")
    workload = build(getattr(loops, name)).workload
    norms = list(itertools.islice(loops.plain_steps(workload, SIZE), 12))
    assert list(logged(cluster, "grad_norm").values()) == pytest.approx(norms, rel=20 * tolerance)
    expected = dict(workload.model.state_dict())
    torch.testing.assert_close(weights(cluster), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("workload", [loops.two_optimizers, loops.gan])
def test_several_optimizers_go_on_alike_from_a_snapshot(workload):
    first, second = Local(workload).train(range(1, 5)), Local(workload).train([1, 2, 3])
    second.replica.load(first.snapshot())
    assert_same(first.train(range(5, 12)).snapshot(), second.train(range(5, 12)).snapshot())


def test_both_passes_of_a_contrastive_loss_draw_the_same_dropout():
    local = Local(loops.contrastive, set=["dict", [["dropout", ["float", "0.5"]]]])
    subtree, given, model = local.replica.subtree, local.built.workload.loss, local.model
    orders = [
        Order(1, 0, index + 7, tuple(range(4 * index, 4 * index + 4)), index) for index in (0, 1)
    ]
    plain, parts = copy.deepcopy(model), []
    for order in orders:
        batch = local.built.train.load(order).batch
        with subtree._running(order.seed):
            parts.append(given.embed(plain, batch))
    embeddings = [torch.cat(views) for views in zip(*parts, strict=True)]
    expected = torch.autograd.grad(given.loss(plain, embeddings), list(plain.parameters()))

    subtree.coupling.couple(orders)
    for order in orders:
        subtree.compute(order, [], Place(chained=order.index > 0, last=order.index > 0), None)
    torch.testing.assert_close([total / 8 for total in subtree.slots.take()], list(expected))
