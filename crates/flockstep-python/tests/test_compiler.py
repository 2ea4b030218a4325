"""When torch may compile, and for what."""

import pytest
import torch
from torch import nn

import flockstep
from flockstep._worker.feed.source import Order
from flockstep._worker.slots import Place
from local import Local, regression


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    yield
    torch.compiler.reset()


def order(length):
    return Order(step=1, epoch=0, seed=length, samples=(0,))


@pytest.mark.parametrize(
    ("first", "ran"),
    [([5, 5], ["static", None, None, "static"]), ([5, 6], ["static", "any", None, "static"])],
)
def test_only_the_first_batches_are_compiled_for_and_each_later_one_has_one_way(first, ran):
    calls, announced = [], []

    def backend(graph, inputs):
        kind = "any" if any(isinstance(given, torch.SymInt) for given in inputs) else "static"
        return lambda *given: calls.append(kind) or graph(*given)

    def workload(_):
        train = flockstep.data.Batches(
            lambda _, rows: torch.ones(rows, 3), identity="rows", length=9
        )
        loss = torch.compile(lambda model, batch: model(batch).mean(), backend=backend)
        return regression(model=nn.Linear(3, 3), train=train, loss=loss)

    replica = Local(workload, tried=False).replica
    replica.prepare(list(map(order, first)), lambda: announced.append(True))
    assert len(announced) == len(set(first))
    for length, expected in zip([5, 9, 1, 5], ran, strict=True):
        calls.clear()
        replica.subtree.compute(order(length), [], Place(), None)
        assert calls == ([expected] if expected else [])
