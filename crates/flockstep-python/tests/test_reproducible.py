"""A run says that it is reproducible only when it is, and knows its data by all of it."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Subset

import flockstep
from local import assert_same, source_of
from plain import CUT, net, parts, replica, trained


class Counting(nn.Module):
    def __init__(self, effect):
        super().__init__()
        self.calls, self.effect = 0, effect

    def forward(self, x):
        self.calls += 1
        return x * self.effect(self.calls)


@pytest.mark.parametrize("effect", [lambda n: 1 + n / 9, lambda n: 1 + (9 < n < 1000)])
def test_a_counter_that_matters_now_or_later_is_refused(effect):
    with pytest.raises(flockstep.UsageError, match=r"changes model\.1\.calls"):
        replica(lambda: {"model": net(Counting(effect))})


def test_a_counter_that_does_not_matter_counts():
    local = trained(lambda: {"model": net(Counting(lambda _: 1))})
    assert local.built.backend.reproducible
    assert local.model[1].calls > 2 * len(CUT)


def test_after_step_may_not_read_what_a_micro_batch_has_left():
    def loss(model, batch):
        model.load = model(batch[0]).detach().mean()
        return cross_entropy(model(batch[0]), batch[1])

    trained(lambda: {"loss": loss, "after_step": lambda *_: None})
    with pytest.raises(flockstep.UsageError, match=r"changes model\.load"):
        replica(lambda: {"loss": loss, "after_step": lambda m, _: m[0].bias.sub_(m.load)})


def test_a_variable_that_after_step_sets_for_the_loss_marks_the_run():
    now = {"scale": 1.0}
    local = replica(
        lambda: {
            "loss": lambda model, batch: now["scale"] * model(batch[0]).mean(),
            "after_step": lambda _, step: now.update(scale=step / 2),
        }
    )
    with pytest.warns(UserWarning, match="after_step changed now"):
        local.whole_step(1, CUT)


class Growing(nn.Module):
    """As dynamic rotary embeddings do, it keeps a table for the longest input so far."""

    def __init__(self):
        super().__init__()
        self.longest = 0
        self.register_buffer("table", torch.zeros(()), persistent=False)

    def forward(self, x):
        if len(x) > self.longest:
            self.longest, self.table = len(x), torch.tensor(len(x) / 10)
        return x + self.table


def test_a_cache_does_not_carry_one_micro_batch_into_the_next():
    fresh, used = (replica(lambda: {"model": net(Growing())}) for _ in range(2))
    used.replica.subtree.forward(used.order(range(9)), used.built.train.load(used.order(range(9))))
    used.replica.subtree.rewind()
    for local in (fresh, used):
        local.whole_step(1, CUT)
    assert_same(fresh.snapshot(), used.snapshot())


@pytest.mark.parametrize("start", [1, 3])
def test_a_forward_pass_that_writes_a_parameter_is_refused(start):
    def loss(model, batch):
        if flockstep.context().step >= start:
            with torch.no_grad():
                (model[0].weight.data if start == 1 else model[0].weight).mul_(0.9)
        return cross_entropy(model(batch[0]), batch[1])

    with pytest.raises(flockstep.UsageError, match=r"writes to the parameter 0\.weight"):
        trained(lambda: {"loss": loss})


class Flipping:
    def __init__(self, from_step):
        self.rows, self.own, self.from_step = parts(dict)["train"], random.Random(0), from_step

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x, y = self.rows[index]
        flips = flockstep.context().step >= self.from_step and self.own.random() < 0.5
        return x.flip(0) if flips else x, y


@pytest.mark.parametrize("from_step", [1, 3])
def test_data_with_a_generator_of_its_own_marks_the_run(from_step):
    def run():
        local = replica(lambda: {"train": Flipping(from_step)})
        return [local.whole_step(step, CUT)["reproducible"] for step in range(1, 52)]

    with pytest.warns(UserWarning, match="not reproducible"):
        marks = run()
    assert (marks[0], marks[-1]) == (from_step > 1, False)


def test_a_loss_with_a_state_of_its_own_marks_the_run():
    calls = itertools.count(1)
    with pytest.warns(UserWarning, match="the loss differs"):
        local = replica(lambda: {"loss": lambda model, batch: model(batch[0]).mean() * next(calls)})
    assert not local.whole_step(1, CUT)["reproducible"]


def test_kernels_must_be_deterministic_until_one_cannot():
    insisted = []

    def loss(model, batch):
        insisted.append(not torch.is_deterministic_algorithms_warn_only_enabled())
        if flockstep.context().step == 2:
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
        return model(batch[0]).mean()

    local = replica(lambda: {"loss": loss})
    assert local.whole_step(1, CUT[:1])["reproducible"]
    assert all(insisted)
    with pytest.warns(UserWarning, match="put_"):
        assert not local.whole_step(2, CUT[:1])["reproducible"]


@pytest.mark.skipif(torch.__version__ < "2.5", reason="an older cond has no backward pass")
def test_cond_takes_a_shape_that_it_has_not_seen():
    def loss(model, batch):
        x = model(batch[0])
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)).mean()

    assert replica(lambda: {"loss": loss}).whole_step(1, CUT)["reproducible"]


class Held:
    def __init__(self, rows, read=lambda row: row):
        self.rows, self.read, self.folder = rows, read, str(id(self))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.read(self.rows[index])


def identity(data):
    return source_of(data).identity(2)


@pytest.mark.parametrize(
    "hold", [list, Held, lambda rows: np.stack(rows)[:, 41], lambda rows: Subset(rows, range(100))]
)
def test_any_change_to_data_in_memory_changes_its_identity(hold):
    rows = list(torch.eye(100))
    changed = [*rows[:41], -rows[41], *rows[42:]]
    assert identity(hold(rows)) == identity(hold(list(rows))) != identity(hold(changed))


def test_files_are_known_by_what_they_hold_and_not_by_where_they_are(tmp_path):
    def files(folder, odd):
        (tmp_path / folder).mkdir(exist_ok=True)
        paths = [tmp_path / folder / str(number) for number in range(100)]
        for number, path in enumerate(paths):
            path.write_text(odd if number == 41 else "a")
        return identity(Held(paths, lambda path: path.read_text()))

    assert files("here", "a") == files("there", "a") != files("here", "b")


def test_computed_samples_are_known_by_their_signs_and_places():
    changes = [lambda x: x, torch.neg, lambda x: x.flip(0)]
    row = torch.tensor([0.0, 1.0, 0.0, 0.0])
    assert len({identity(Held(range(9), lambda _, f=f: f(row))) for f in changes}) == 3
