"""What an undisturbed run computes."""

import math
import re
from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file, load_model
from torch.utils.data import default_collate

import workloads
from cluster import ROOT, Cluster, train
from conftest import STEPS, notes


def micro_batches(cluster):
    """The distinct micro-batches of each step. The runtime may compute one twice."""
    steps = defaultdict(dict)
    for batch in notes(cluster, "batches"):
        steps[batch["step"]][tuple(batch["samples"])] = batch
    return dict(sorted(steps.items()))


def samples_by_epoch(cluster):
    epochs = defaultdict(list)
    for step in micro_batches(cluster).values():
        for samples, batch in step.items():
            epochs[batch["epoch"]] += samples
    return [sorted(samples) for samples in epochs.values()]


@pytest.fixture(scope="module")
def nine_samples(tmp_path_factory):
    flags = "--workers 3 --min-workers 3 --epochs 8 --micro-batches 2 --micro-batch-size 4"
    return train(tmp_path_factory.mktemp("plain"), "plain", flags)


def test_each_epoch_uses_each_sample_once_and_ends_with_a_short_step(nine_samples):
    assert samples_by_epoch(nine_samples) == [list(range(9))] * 8
    assert [event["samples"] for event in nine_samples.events("step_committed")] == [8, 1] * 8


def test_two_samples_train_on_three_workers(tmp_path):
    flags = "--workers 3 --min-workers 3 --epochs 2 --micro-batch-size 1 --set samples=2"
    assert samples_by_epoch(train(tmp_path, "plain", flags)) == [[0, 1]] * 2


def test_weights_match_a_plain_loop_over_one_large_batch_a_step(nine_samples):
    """With uneven and zero counts, clipping, warm-up, a tied head, and heads that sit out."""
    torch.manual_seed(0)
    model, data = workloads.Net(noisy=False), workloads.Tokens(workloads.PLAIN_TARGETS)
    initial = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4)
    losses, counts = [], set()
    for step, batches in micro_batches(nine_samples).items():
        counts |= {sum(data.targets[index] for index in batch) for batch in batches}
        loss = workloads.token_loss(model, default_collate([data[i] for b in batches for i in b]))
        losses.append(pytest.approx(loss.mean.item(), rel=1e-4) if loss.count else None)
        if loss.count:
            optimizer.zero_grad()
            loss.mean.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), workloads.CLIP)
            optimizer.param_groups[0]["lr"] = workloads.LR * workloads.warm_up(step - 1)
            optimizer.step()
    assert {0, 1, 99} <= counts
    assert [event["loss"] for event in nine_samples.events("step_committed")] == losses

    trained = load_file(nine_samples.dir / "model.safetensors")
    untied = trained | {"head.weight": trained["embedding.weight"]}
    torch.testing.assert_close(untied, dict(model.state_dict()), atol=1e-4, rtol=1e-4)
    moved = {
        name.split(".")[0] for name in trained if not torch.equal(trained[name], initial[name])
    }
    assert moved == {"embedding", "body", "rare"}


def test_an_unused_head_has_no_optimizer_state(reference):
    [manifest] = (reference.dir / "checkpoints").glob("step-*.json")
    names = [name for name, _ in workloads.Net(noisy=True).named_parameters()]
    stateful = {n for i, n in enumerate(names) if f"state.{i}.exp_avg" in manifest.read_text()}
    assert stateful == {name for name in names if not name.startswith(("unused", "frozen"))}


def test_the_model_loads_under_its_own_names_with_averaged_statistics(reference):
    model = workloads.Net(noisy=True)
    load_model(model, reference.dir / "model.safetensors")
    updates = [event for event in reference.events("step_committed") if event["count"]]
    assert model.norm.num_batches_tracked == len(updates)
    # The shifts of the samples average 1.35. Any one micro-batch's are far from that.
    assert model.norm.running_mean.mean().item() == pytest.approx(1.35, abs=0.3)


def test_evaluation_measures_each_split_with_the_averaged_model(reference):
    model = workloads.Net(noisy=True).eval()
    model.load_state_dict(torch.load(reference.dir / "export/average.pt"))
    evaluation = reference.summary["evaluation"]
    assert evaluation["train/count"] == sum(workloads.TARGETS)
    for prefix, targets in [("", [1] * 7), ("test/", [5] * 3)]:
        loss = workloads.token_loss(model, default_collate(list(workloads.Tokens(targets))))
        assert evaluation[f"{prefix}count"] == sum(targets)
        assert evaluation[f"{prefix}loss"] == pytest.approx(loss.mean.item(), rel=1e-5)
        assert evaluation[f"{prefix}accuracy"] == pytest.approx(loss.metrics["accuracy"].item())


def test_each_micro_batch_draws_its_own_random_numbers(reference):
    draws = [batch["draw"] for step in micro_batches(reference).values() for batch in step.values()]
    assert len(set(draws)) == len(draws) > STEPS


def test_after_step_sees_the_step_the_epoch_and_the_next_rate(reference):
    for seen in notes(reference, "rates"):
        step = seen["step"]
        cosine = (1 + math.cos(math.pi * (step - 20) / STEPS)) / 2
        factor = 0.1 + 0.9 * step / 20 if step < 20 else cosine
        assert (seen["epoch"], seen["lr"]) == (
            (step - 1) // 3,
            pytest.approx(workloads.LR * factor),
        )
    assert step == STEPS


def test_a_worker_is_probed_and_the_run_is_reproducible(reference):
    [probed] = reference.events("worker_probed")
    assert "workloads:everything" in probed.values()
    assert probed["device"].startswith("cpu")
    assert reference.summary["reproducible"] is True


def test_a_scheduler_and_a_worker_that_are_started_apart_train_in_bf16(tmp_path, nine_samples):
    flags = "--steps 2 --micro-batches 2 --micro-batch-size 4 --precision bf16"
    with Cluster(tmp_path, "plain", flags, command="scheduler") as scheduler:
        scheduler.wait_for("scheduler_started")
        with Cluster(tmp_path, "plain", "--join run", command="worker", placement="") as worker:
            worker.finish()
        scheduler.finish()
    ours, exact = (run.events("step_committed")[0]["loss"] for run in (scheduler, nine_samples))
    assert ours != exact
    assert ours == pytest.approx(exact, rel=0.02)

    refused = train(tmp_path, "plain", flags.replace("bf16", "f32"), status=2)
    assert "precision is f32, but the run has bf16" in refused.output


def test_the_small_example_learns(tmp_path):
    cluster = train(tmp_path, f"{ROOT}/examples/pytorch/spirals.py:workload", "--steps 300")
    assert cluster.summary["evaluation"]["accuracy"] > 0.95


def test_the_small_gpt2_learns_and_shows_its_tokens_and_its_memory(tmp_path):
    flags = f"--set text={ROOT}/README.md --set size=tiny --steps 30 --micro-batches 1"
    cluster = train(tmp_path, f"{ROOT}/examples/pytorch/gpt2.py:workload", flags)
    assert cluster.summary["evaluation"]["loss"] < 4
    assert re.search(r"peak \S+ [MG]iB .* tokens/s", cluster.output)
