"""Which of a model's parts are in training mode."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn


def wake(model: nn.Module, held: Iterable[Tensor]) -> None:
    """Puts in training mode what has only arrived in evaluation mode, as pretrained models do.

    Two things are the user's own choice, and stay: a part whose parameters are all frozen, and a
    single layer inside a model that trains. Beneath an adapter all is frozen, by no such choice.
    """
    trained = {parameter for parameter in held if parameter.requires_grad}
    for part, is_adapted in _arrivals(model, trained, is_adapted=False, is_root=True):
        frozen = [] if is_adapted else list(_frozen_parts(part, trained))
        with _kept([module for own in frozen for module in own.modules()]):
            part.train()


@contextmanager
def kept(model: nn.Module) -> Iterator[None]:
    """After it, each submodule has the mode that it had before."""
    with _kept(list(model.modules())):
        yield


@contextmanager
def _kept(modules: list[nn.Module]) -> Iterator[None]:
    modes = [module.training for module in modules]
    try:
        yield
    finally:
        for module, training in zip(modules, modes, strict=True):
            # Some modules do work in `train`, which also sets their children. Those come later.
            if module.training != training:
                module.train(training)
            module.training = training


def _arrivals(
    module: nn.Module, trained: set[Tensor], *, is_adapted: bool, is_root: bool = False
) -> Iterator[tuple[nn.Module, bool]]:
    is_adapted |= hasattr(module, "peft_config")
    if module.training:
        for child in module.children():
            yield from _arrivals(child, trained, is_adapted=is_adapted)
    elif is_root or (
        (is_adapted or _learns(module, trained)) and any(True for _ in module.children())
    ):
        yield module, is_adapted


def _frozen_parts(module: nn.Module, trained: set[Tensor]) -> Iterator[nn.Module]:
    for child in module.children():
        if _learns(child, trained):
            yield from () if hasattr(child, "peft_config") else _frozen_parts(child, trained)
        elif any(True for _ in child.parameters()):
            yield child


def _learns(module: nn.Module, trained: set[Tensor]) -> bool:
    return not trained.isdisjoint(module.parameters())
