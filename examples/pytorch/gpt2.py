"""Trains GPT-2 from scratch on a text file. On GPUs, with 124 M parameters and 64k tokens a step:

pip install transformers
flockstep run --python examples/pytorch/gpt2.py:workload --set text=corpus.txt --precision bf16 \\
    --micro-batches 8 --micro-batch-size 8 --steps 1000 --compile --run-dir runs/gpt2

On a CPU, with 0.8 M parameters, bytes for tokens and no download:

flockstep run --python examples/pytorch/gpt2.py:workload --set text=corpus.txt --set size=tiny \\
    --micro-batches 4 --micro-batch-size 8 --steps 500 --run-dir runs/tiny

`--set tokenizer=` takes `bytes`, or a tokenizer's name or folder. For a corpus that does not fit in
memory, `--set tokens=` names files of 16-bit token ids in place of the text.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import flockstep
from flockstep import data


@dataclass(frozen=True)
class Size:
    layers: int
    heads: int
    width: int
    context: int
    tokenizer: str
    lr: float


SIZES = {
    "124M": Size(12, 12, 768, 1024, "openai-community/gpt2", 6e-4),
    "tiny": Size(4, 4, 128, 64, "bytes", 3e-3),
}
# GPT-2 has 50,257 tokens. Matrix products are quicker with a multiple of 64.
SYMBOLS = 50_304
HELD_OUT = 0.05


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        width, self.heads = size.width, size.heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.attention_out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp_in, self.mlp_out = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        hidden = functional.gelu(self.mlp_in(self.mlp_norm(x)), approximate="tanh")
        return torch.add(x, self.mlp_out(hidden))


class Gpt2(nn.Module):
    def __init__(self, size: Size, symbols: int = SYMBOLS) -> None:
        super().__init__()
        self.tokens = nn.Embedding(symbols, size.width)
        self.positions = nn.Embedding(size.context, size.width)
        self.blocks = nn.Sequential(*(Block(size) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width)
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2:
                # Each block adds two outputs to the residual stream, whose variance is to stay.
                outputs = 2 * size.layers if name.endswith("_out.weight") else 1
                nn.init.normal_(parameter, std=0.02 / math.sqrt(outputs))
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        return functional.linear(self.norm(self.blocks(x)), self.tokens.weight)


def loss(model: nn.Module, batch: list[Tensor]) -> flockstep.Loss:
    inputs, targets = batch
    mean = functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
    return flockstep.Loss(mean=mean, count=targets.numel())


def tokenize(file: Path, tokenizer: str) -> tuple[Tensor, int]:
    """The tokens of a text file, and how many different ones the model needs room for."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise flockstep.UsageError(f"cannot read {file} as UTF-8 text: {error}") from None
    if tokenizer == "bytes":
        return torch.tensor(list(text.encode())), 256
    from transformers import AutoTokenizer

    encoder = AutoTokenizer.from_pretrained(tokenizer)
    return torch.tensor(encoder.encode(text, verbose=False)), -(-len(encoder) // 64) * 64


def read(config: flockstep.Config, size: Size) -> tuple[Any, Any, int]:
    """The training data, the validation data and the number of symbols."""
    if files := config.path("tokens", None):
        windows = data.Tokens(size.context + 1, type="u16", overlap=1, vocabulary=SYMBOLS)
        return data.Sharded(files, windows, transform=lambda t: (t[:-1], t[1:])), None, SYMBOLS
    file = config.path("text")
    tokens, symbols = tokenize(file, config.get("tokenizer", size.tokenizer))
    if len(tokens) <= 2 * size.context:
        raise flockstep.UsageError(
            f"{file} has {len(tokens)} tokens, and needs {2 * size.context + 1}"
        )
    rows = tokens.unfold(0, size.context + 1, size.context)
    held_out = math.ceil(HELD_OUT * len(rows))
    train, validation = (
        TensorDataset(part[:, :-1], part[:, 1:]) for part in (rows[:-held_out], rows[-held_out:])
    )
    return train, validation, symbols


def workload(config: flockstep.Config) -> flockstep.Workload:
    if (size := SIZES.get(config.get("size", "124M"))) is None:
        raise flockstep.UsageError(f"--set size= must be {' or '.join(SIZES)}")
    train, validation, symbols = read(config, size)
    model = Gpt2(size, symbols)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, config.get("lr", size.lr), (0.9, 0.95), fused=True)
    steps = config.run.total_steps(train)

    def schedule(completed: int) -> float:
        """It warms up for a twentieth of the run, and falls along a cosine to a tenth."""
        cosine = 0.55 + 0.45 * math.cos(math.pi * min(completed / steps, 1))
        return min(20 * (completed + 1) / steps, 1) * cosine

    return flockstep.Workload(
        model=model,
        optimizer=optimizer,
        lr_scheduler=schedule,
        train=train,
        validation=validation,
        loss=loss,
        clip_norm=1.0,
    )
