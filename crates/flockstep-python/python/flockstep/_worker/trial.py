"""Tries a workload before its first step, to learn what a step must do to equal one large batch.

Every worker makes the same trial, on the run's first micro-batches and the state as it was built.
So all learn the same, whenever they join. The trial leaves the state as it found it.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from flockstep._errors import UsageError
from flockstep._worker import identity, modes, rules, sources
from flockstep._worker.attributes import Key, equal
from flockstep._worker.buffers import Rule, bits, is_expanded
from flockstep._worker.build import Built
from flockstep._worker.feed.source import Order
from flockstep._worker.measure import SAY_THE_COUNT
from flockstep._worker.readings import Readings
from flockstep._worker.slots import Place
from flockstep._worker.subtree import Subtree

# A backward pass from so many times the loss sets off whatever clamps or normalises gradients.
_BOOST = 2.0**16
# What a counter is tried at. Many periods divide the last.
_LATE = (30, 3000, 720_719_999, 720_720_000)


class Trial:
    def __init__(self, built: Built, subtree: Subtree, orders: list[Order]) -> None:
        self._built, self._subtree, self._orders = built, subtree, orders
        self._attributes, self._order = built.attributes, orders[0]
        self._sample, self._shared = built.inventory.sample(), sources.shared_values(built.workload)

    def first_pass(self) -> float:
        """Computes the first micro-batch, and returns its seconds."""
        started = time.perf_counter()
        self._loss, self._norms = self.compute(self._order)
        return time.perf_counter() - started

    def compute(self, order: Order, boost: float = 1) -> tuple[str, Tensor]:
        """The loss and the gradients' norms. Attributes stay as the pass leaves them."""
        subtree = self._subtree
        try:
            with subtree.on_trial(boost):
                passed = subtree.compute(order, [], Place(), None)
                while isinstance(passed, str):
                    passed = subtree.compute(order, [], Place(), None)
            sums = subtree.slots.take()[: len(self._built.inventory.parameters)]
            norms = [total.norm() for total in sums if total is not None]
            loss = passed["summed"]["measures"][0]["loss"]
            return loss, torch.stack(norms) if norms else torch.zeros(0)
        finally:
            subtree.clear()

    def conclude(self) -> None:
        """Follows `first_pass`."""
        self._built.inventory.compare(self._sample, Readings())()
        self._repeat()
        self._attributes.commit()
        self._find_rules()
        # A variable that the loss itself changes is a log, and not a setting.
        now = sources.shared_values(self._built.workload)
        self._attributes.watched = {name for name in now if now[name] == self._shared.get(name)}
        if self._subtree.compiler.in_use and not self._built.is_whole:
            self._look_for_hidden_divisors()
        train, order = self._built.train, self._order
        if identity.exact(train.load(order).batch) != identity.exact(train.load(order).batch):
            self._built.backend.not_reproducible(identity.VARIES)

    def _repeat(self) -> None:
        """The same micro-batch must give the same loss again, and gradients that scale with it."""
        attributes, backend = self._attributes, self._built.backend
        attributes.commit()
        tensors = attributes.tensors()
        sums = {key: _checksum(tensor) for key, tensor in tensors.items()}
        loss, norms = self.compute(self._order, _BOOST)
        rebound = attributes.rebound()
        counters = [key for key, old in rebound.items() if _has_counted(old, attributes.get(key))]
        drifting = [
            key
            for key in tensors
            if isinstance(now := attributes.get(key), Tensor) and _checksum(now) != sums[key]
            if backend.reproducible
        ]
        repeats = loss == self._loss or not backend.reproducible
        if not repeats and not counters + drifting:
            backend.not_reproducible(
                "the loss differs when a micro-batch is computed again; keep no state in it, and "
                "draw from the global generators of random, numpy.random or torch"
            )
        elif not repeats:
            self._refuse_state(counters + drifting)
        # What a micro-batch leaves behind is one worker's, so `after_step` may not use it.
        read = sources.names_in_after_step(self._built.workload) - {"weight", "bias"}
        self._refuse_state([key for key in {*rebound, *drifting} if key[1] in read])
        if backend.reproducible:
            scalars = [key for key in drifting if attributes.get(key).numel() == 1]
            self._refuse_state([key for key in counters + scalars if self._matters_later(key)])
        attributes.free.update(counters)
        slack = 1e-3 * float(self._norms.nan_to_num(0, 0).sum())
        is_linear = norms.shape == self._norms.shape and torch.allclose(
            norms, self._norms, rtol=0.05, atol=slack, equal_nan=True
        )
        self._subtree.from_mean = _has_backward_hooks(self._built.workload.model) or (
            loss == self._loss and not is_linear
        )

    def _matters_later(self, key: Key) -> bool:
        attributes, count = self._attributes, self._attributes.get(key)
        losses = {self._loss}
        for late in _LATE:
            with suppress(Exception):
                is_tensor = isinstance(count, Tensor)
                attributes.put(
                    key, torch.full_like(count, late) if is_tensor else type(count)(late)
                )
                losses.add(self.compute(self._order)[0])
        attributes.put(key, count)
        return len(losses) > 1

    def _refuse_state(self, keys: list[Key]) -> None:
        if keys:
            names = ", ".join(sorted(map(self._attributes.name, keys))[:5])
            raise UsageError(
                f"the forward pass changes {names}, so each worker would have a value of its own. "
                "Make it a saved buffer with register_buffer, change it in after_step, or use "
                "flockstep.context().step"
            )

    def _find_rules(self) -> None:
        built, buffers = self._built, self._subtree.buffers
        inventory, known = built.inventory, built.rules
        open_ = [name for name in buffers.sites if name not in known]
        if not open_:
            return
        start = {name: buffers.sites[name].get().clone() for name in open_}
        orders = self._order, self._orders[-1]
        after = [self._values_after(order, range(len(order.samples)), start) for order in orders]
        start = {n: old for n, old in start.items() if not all(_same(old, new[n]) for new in after)}
        found: dict[str, Rule] = {name: rules.usual(name, inventory) for name in start}
        if start and not built.is_whole:
            # A second start shows what becomes of an old value that is not 0.
            starts = [start, {name: after[1][name] for name in start}, start]
            found |= rules.fit_all(self._experiments(starts), inventory)
        known |= found
        buffers.follow(known)

    def _experiments(self, starts: list[dict[str, Tensor]]) -> dict[str, rules.Values]:
        """It has none if the workload cannot take half a micro-batch."""
        first, last = self._order, self._orders[-1]
        with suppress(Exception), self._quiet():
            runs = list(map(self._experiment, starts, (first, first, last), (last, last, first)))
            return {
                name: rules.Values(
                    *(
                        torch.cat([values[name].flatten().double() for values in column])
                        for column in zip(*runs, strict=True)
                    )
                )
                for name in starts[0]
            }
        return {}

    def _experiment(
        self, start: dict[str, Tensor], order: Order, other: Order
    ) -> list[dict[str, Tensor]]:
        """In the order of the fields of `rules.Values`."""
        if len(order.samples) < 2:
            order = replace(order, samples=order.samples + other.samples[:1])
        half = self._built.train.load(order).samples // 2
        left, right = list(range(half)), list(range(half, 2 * half))
        plan = [(order, left + right), (replace(order, seed=order.seed ^ 1), left + right)]
        plan += [(order, rows) for rows in (left, right, left + left, right + right)]
        return [start, *(self._values_after(*run, start) for run in plan)]

    def _values_after(
        self, order: Order, rows: Any, start: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """The buffers of `start` after a forward pass over some `rows` of a micro-batch."""
        subtree, sites = self._subtree, self._subtree.buffers.sites
        try:
            with torch.no_grad():
                for name, value in start.items():
                    if not is_expanded(buffer := sites[name].get()):
                        buffer.copy_(value)
            # The data keeps its own seed, so that only the model's random numbers vary.
            source = replace(order, seed=order.seed & ~1)
            subtree.forward(order, self._built.train.load_rows(source, rows))
            return {name: sites[name].get().detach().clone() for name in start}
        finally:
            subtree.rewind()

    @contextmanager
    def _quiet(self) -> Iterator[None]:
        """Without dropout and BatchNorm, a sample gives the same in any company."""
        model = self._built.workload.model
        with modes.kept(model):
            for module in model.modules():
                is_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
                if is_norm or "Drop" in type(module).__name__:
                    module.training = False
            self._attributes.commit()
            try:
                yield
            finally:
                self._attributes.rewind()
        self._attributes.commit()

    def _look_for_hidden_divisors(self) -> None:
        """Compiled code shows no divisor, so a bare mean must not need one."""
        subtree, train = self._subtree, self._built.train
        if subtree.sees_divisors:
            return
        units = set[tuple[float, ...]]()
        for order in self._orders:
            with subtree.compiler.suspended():
                try:
                    measure = subtree.forward(order, loaded := train.load(order))
                finally:
                    subtree.rewind()
            if not (terms := [term for term in measure.terms if term.is_loss]):
                return
            units.add(tuple(float(term.divisor) / loaded.samples for term in terms))
            if len(units) > 1 or any(term.has_class_weights for term in terms):
                raise UsageError(
                    "the loss is a bare mean whose divisor differs between micro-batches, and "
                    f"compiled code hides that divisor: {SAY_THE_COUNT}, or do not compile it"
                )


def _has_counted(old: object, new: object) -> bool:
    return type(old) in (int, float) and type(new) in (int, float) and not equal(old, new)


def _checksum(tensor: Tensor) -> str:
    is_plain = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta)
    return repr(tensor.detach().sum().item()) if is_plain else ""


def _same(left: Tensor, right: Tensor) -> bool:
    return torch.equal(bits(left), bits(right))


def _has_backward_hooks(model: nn.Module) -> bool:
    """Those of the user, who may be logging what they see."""
    on_modules = any(m._backward_hooks or m._backward_pre_hooks for m in model.modules())
    hooks = (p._post_accumulate_grad_hooks or () for p in model.parameters())
    return on_modules or any(len(own) > 1 for own in hooks)
