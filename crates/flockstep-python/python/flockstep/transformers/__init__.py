"""Hugging Face's `Trainer`, on Flockstep's workers. Every other name is `transformers`' own."""

from typing import Any

import transformers

from flockstep.transformers._trainer import Seq2SeqTrainer, Trainer

__all__ = ["Seq2SeqTrainer", "Trainer"]


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(transformers, name)
