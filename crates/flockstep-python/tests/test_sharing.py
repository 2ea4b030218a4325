"""`--shard optimizer`: among replicas in this process, and under real clusters."""

import functools
import json

import pytest
import torch

import capped
import flockstep
import sharing
from cluster import HERE, Cluster, assert_one_worker_was_replaced, train
from local import Local, assert_same, build, regression

WORKLOAD = f"{HERE / 'sharing.py'}:workload"
SHAPE = "--micro-batches 4 --micro-batch-size 4 --schedule-length 60steps"
RECENT = pytest.mark.skipif(bool(sharing.LACKING), reason=f"this torch lacks {sharing.LACKING}")


def step_all(holders, step, shares):
    """Each computes the whole step, and the first holder of each unit publishes it."""
    published, notes, left = [], "", set().union(*shares)
    for holder, share in zip(holders, shares, strict=True):
        holder.train([step])
        places = holder.replica.packing.places(buffer := holder.buffer())
        notes += holder.built.shares.publish(share & left, places)
        published.append(buffer)
        left -= share
    for other in published[1:]:
        published[0].bytes.view(torch.float32).add_(other.bytes.view(torch.float32))
    for holder in holders:
        holder.built.shares.follow(notes)
    return published[0]


def union(holders):
    first, *others = (holder.snapshot() for holder in holders)
    for other in others:
        assert other.values == first.values
        first.state |= {name: t for name, t in other.state.items() if not t.is_meta}
        first.model |= {name: t for name, t in other.model.items() if t.dtype == torch.float32}
    return first


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("optimizer", sharing.OPTIMIZERS)
def test_holders_that_hand_units_over_end_as_one_worker_does(optimizer, dtype):
    def workload(_):
        return sharing.make(optimizer, dtype)

    holders = [Local(workload, sharded=True) for _ in range(3)]
    units = range(len(holders[0].description["units"]))
    shares = [set(units[::2]), set(units[1::2]), set()]
    for holder, share in zip(holders, shares, strict=True):
        holder.built.shares.hold(share)
    for step in range(1, 8):
        weights = step_all(holders, step, shares)
        if step == 4:
            holders[2].replica.state.take(shares[0], holders[0].snapshot())
        for holder in holders:
            holder.replica.settle(weights)
        if step == 4:
            shares = [set(), shares[1], shares[0]]
            holders[0].built.shares.hold(set())
    expected = Local(workload).train(range(1, 8)).snapshot()
    assert_same(union(holders), expected)

    left = holders[0].snapshot()
    own = tuple(unit["prefix"] for unit in holders[0].description["units"])
    assert {t.is_meta for name, t in left.state.items() if name.startswith(own)} == {True}
    assert left.model["layers.0.weight"].dtype == getattr(torch, dtype)
    for holder in holders:
        holder.replica.load(expected)
    assert_same(union(holders), expected)


def test_a_worker_is_charged_only_for_the_state_that_it_is_sure_to_have():
    def charged(optimizer):
        units = build(lambda _: regression(optimizer=optimizer)).describe()["units"]
        return [unit["bytes"] for unit in units]

    assert charged(torch.optim.AdamW) == [8 * 9, 8 * 3]
    assert charged(torch.optim.SGD) == charged(type("AdamW", (torch.optim.AdamW,), {})) == [0, 0]


class Coupled(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        held = [p for p in self.param_groups[0]["params"] if p.grad is not None]
        for parameter in held:
            parameter -= (
                self.param_groups[0]["lr"] * parameter.grad / sum(p.grad.norm() for p in held)
            )


def hooked(parameters):
    optimizer = torch.optim.SGD(parameters)
    optimizer.register_step_post_hook(lambda *_: pytest.fail("the user's hook has run"))
    return optimizer


def warm_up(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"optimizer": hooked}, "a hook on the step of SGD"),
        ({"optimizer": Coupled, "lr_scheduler": warm_up}, "Coupled, in which one"),
        ({"after_step": lambda model, _: print(model.bias.grad)}, r"reads \.grad"),
        ({"model": torch.nn.Linear(3, 3).double()}, "weight, which is torch.float64"),
    ],
)
def test_what_cannot_be_shared_out_is_refused_by_name(changes, cause):
    with pytest.raises(flockstep.UsageError, match=cause):
        build(lambda _: regression(**changes), sharded=True)


@pytest.fixture(scope="module")
def digest_of_one(tmp_path_factory):
    @functools.cache
    def digest(flags):
        return train(tmp_path_factory.mktemp("one"), WORKLOAD, flags).summary["digest"]

    return digest


@pytest.mark.parametrize(
    ("kind", "cluster"),
    [
        ("", "--workers 3 --exchange gloo"),
        pytest.param(
            "--set optimizer=muon --precision bf16-weights --accumulate 2",
            "--workers 3",
            marks=RECENT,
        ),
    ],
)
def test_a_holder_is_killed_and_no_checkpoint_is_read(tmp_path, digest_of_one, kind, cluster):
    flags = f"{SHAPE} --steps 60 {kind}"
    sharded = "--shard optimizer --min-workers 3 --set trap=20 --checkpoint-every 15"
    run = train(tmp_path, WORKLOAD, f"{flags} {cluster} {sharded}")
    assert_one_worker_was_replaced(run.dir)
    assert run.summary["digest"] == digest_of_one(flags)
    assert [event["step"] for event in run.events("step_committed")] == list(range(1, 61))
    before, *_, after = run.events("shares_held")
    assert after["step"] >= 20
    assert (len(after["shares"]), after["copies"]) == (len(before["shares"]), 2) == (3, 2)


@pytest.mark.parametrize(
    ("optimizer", "workers"), [("sgd", 4), pytest.param("adafactor", 5, marks=RECENT)]
)
def test_more_holders_give_the_digest_of_one(tmp_path, digest_of_one, optimizer, workers):
    flags = f"{SHAPE} --steps 12 --set optimizer={optimizer}"
    cluster = f"--workers {workers} --min-workers {workers} --shard optimizer"
    assert train(tmp_path, WORKLOAD, f"{flags} {cluster}").summary["digest"] == digest_of_one(flags)


def test_writers_that_copy_only_their_shares_still_find_a_difference(tmp_path, digest_of_one):
    flags = "--workers 3 --min-workers 3 --checkpoint-every 30 --check-every 1000 --set damage=28"
    run = train(tmp_path, WORKLOAD, f"{SHAPE} --steps 60 {flags}")
    assert run.events("checkpoint_failed", step=30, cause="its writers' states differ")
    assert run.summary["digest"] == digest_of_one(f"{SHAPE} --steps 60 ")


def test_bf16_weights_suit_norms_and_a_moving_average():
    def workload(_):
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.LayerNorm([4, 3]))
        swa = torch.optim.swa_utils
        average = swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(0.5))
        return regression(
            model=model,
            state={"average": average},
            after_step=lambda model, _: average.update_parameters(model),
        )

    local = Local(workload, precision="bf16-weights").train([1])
    first = local.model[0].weight.detach().clone()
    second = local.train([2]).model[0].weight.detach()
    average = local.built.workload.state["average"].module[0].weight
    assert second.dtype == torch.bfloat16
    torch.testing.assert_close(average, (first.float() + second.float()) / 2)


def test_bf16_weights_round_the_matrices_and_a_shared_master_waits_for_its_holder():
    local = Local(lambda _: regression(), precision="bf16-weights", sharded=True)
    assert (local.model.weight.dtype, local.model.bias.dtype) == (torch.bfloat16, torch.float32)
    given = local.snapshot()
    given.model["weight"] = given.model["weight"].float()
    local.replica.load(given)
    assert local.snapshot().model["weight"].dtype == torch.bfloat16
    given.model["weight"] += 1e-5
    local.replica.load(given)
    local.built.shares.hold([0])
    assert_same(local.snapshot(), given)


@pytest.mark.namespaces
def test_a_model_that_fails_under_a_memory_cap_trains_sharded_through_a_kill(tmp_path):
    target, (whole, shared) = f"{HERE / 'capped.py'}:workload", (tmp_path / "a", tmp_path / "b")
    flags = "--steps 4 --micro-batches 5 --micro-batch-size 1 --precision bf16-weights"
    expected = train(tmp_path, target, flags).summary["digest"]
    with capped.groups() as group:
        flags += f" --workers 5 --min-workers 5 --heartbeat-timeout 1m --set group={group}"
        for folder in (whole, shared):
            folder.mkdir()
        with Cluster(whole, target, flags) as run:
            run.wait_for("worker_left")
            assert not run.events("checkpoint_saved")
        run = train(shared, target, f"{flags} --shard optimizer --set trap=3")
    assert_one_worker_was_replaced(run.dir)
    assert (run.summary["digest"], run.events("checkpoint_restored")) == (expected, [])


def test_a_run_goes_back_for_a_lost_share_and_resumes_with_or_without(tmp_path, digest_of_one):
    train(tmp_path, WORKLOAD, f"{SHAPE} --steps 10")
    flags = "--workers 2 --shard optimizer --shard-copies 1 --checkpoint-every 15 --set trap=25"
    run = train(tmp_path, WORKLOAD, f"{SHAPE} --steps 40 {flags} --min-workers 2")
    assert [event["step"] for event in run.events("checkpoint_restored")] == [10, 15]
    assert "going back from step 24" in run.output
    run = train(tmp_path, WORKLOAD, f"{SHAPE} --steps 60")
    assert run.summary["digest"] == digest_of_one(f"{SHAPE} --steps 60 ")


def test_a_damaged_share_takes_every_worker_to_an_older_checkpoint(tmp_path, digest_of_one):
    flags = f"{SHAPE} --workers 2 --min-workers 2 --shard optimizer --shard-copies 1"
    train(tmp_path, WORKLOAD, f"{flags} --steps 20 --checkpoint-every 10")
    store = tmp_path / "run/checkpoints"
    state = json.loads((store / "step-0000000020.json").read_text())["tensors"]["state"]
    (store / "chunks" / state["optimizer.state.0.exp_avg"]["pieces"][0]["chunk"]).unlink()
    with Cluster(tmp_path, WORKLOAD, f"{flags} --steps 60 --keep-best max:loss") as run:
        [restored] = run.finish().events("checkpoint_restored")
    assert (restored["step"], len(restored["skipped"]) > 0) == (10, True)
    assert run.summary["digest"] == digest_of_one(f"{SHAPE} --steps 60 ")


def test_shared_masters_start_from_a_folder_and_resume_as_one_workers_do(tmp_path):
    flags = f"{SHAPE} --precision bf16-weights --eval-every 4 --keep-best max:loss"
    first, whole, shared = (tmp_path / name for name in ("first", "whole", "shared"))
    for folder in (first, whole, shared):
        folder.mkdir()
    train(first, WORKLOAD, f"{flags} --steps 2")
    flags += f" --init {first / 'run'}"
    expected = train(whole, WORKLOAD, f"{flags} --steps 16")
    flags += " --shard optimizer --shard-copies 1 --workers 2 --min-workers 2"
    train(shared, WORKLOAD, f"{flags} --steps 8")
    run = train(shared, WORKLOAD, f"{flags} --steps 16")
    assert run.summary == expected.summary
    models = [(one.dir / "model.safetensors").read_bytes() for one in (run, expected)]
    assert models[0] == models[1]
