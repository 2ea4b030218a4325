"""The models that both sides of the training benchmark run, and Flockstep's workload for them."""

import os
import runpy
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

if TYPE_CHECKING:
    import flockstep

SYMBOLS, CONTEXT, WIDTH, HEADS, LAYERS = 65, 64, 128, 4, 4
SIMULATED_SECONDS, SLOWDOWN, WAITING_SECONDS = 0.02, 3, 0.3

Batch = tuple[Tensor, Tensor]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class Gpt(nn.Module):
    """0.8 M parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(SYMBOLS, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, SYMBOLS))

    def forward(self, tokens: Tensor) -> Any:
        return self.head(self.blocks(self.tokens(tokens) + self.positions))


class Simulated(nn.Linear):
    """It waits in place of computing. The first process to run it waits three times as long."""

    def __init__(self) -> None:
        super().__init__(64, 10)
        self.seconds = 0.0

    def forward(self, input: Tensor) -> Tensor:
        if not self.seconds:
            try:
                os.close(os.open("slow", os.O_CREAT | os.O_EXCL))
                self.seconds = SLOWDOWN * SIMULATED_SECONDS
            except FileExistsError:
                self.seconds = SIMULATED_SECONDS
        time.sleep(self.seconds)
        return super().forward(input)


class Waiting(nn.Linear):
    """It waits in place of computing, and has 1 M parameters."""

    def __init__(self) -> None:
        super().__init__(64, 16_384)

    def forward(self, input: Tensor) -> Tensor:
        time.sleep(WAITING_SECONDS)
        return super().forward(input)


def mlp() -> nn.Module:
    """8.5 M parameters."""
    hidden = [layer for n in (64, 2048, 2048) for layer in (nn.Linear(n, 2048), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(2048, 10))


def layers(width: int) -> nn.Module:
    """32 equal layers."""
    model = nn.Sequential(
        *(part for _ in range(32) for part in (nn.Linear(width, width), nn.Tanh()))
    )
    for weight in (parameter for parameter in model.parameters() if parameter.dim() == 2):
        # Smaller weights would let the gradients vanish, and tiny numbers are slow.
        nn.init.xavier_normal_(weight, gain=nn.init.calculate_gain("tanh"))
    return model


def gpt2() -> nn.Module:
    """The example's GPT-2, with 124 M parameters."""
    path = Path(__file__).parents[2] / "examples/pytorch/gpt2.py"
    # It imports Flockstep's package, which only a worker has by itself.
    sys.path.append(str(path.parents[2] / "crates/flockstep-python/python"))
    example = runpy.run_path(str(path))
    model: nn.Module = example["Gpt2"](example["SIZES"]["124M"])
    return model


def text(size: int, symbols: int = SYMBOLS, context: int = CONTEXT) -> Batch:
    tokens = torch.randint(symbols, (size, context + 1))
    return tokens[:, :-1], tokens[:, 1:]


def features(size: int, width: int = 64) -> Batch:
    return torch.randn(size, width), torch.randint(10, (size,))


# Each model with its data and its micro-batch size.
MODELS: dict[str, tuple[Callable[[], nn.Module], Callable[[int], Batch], int]] = {
    "gpt": (Gpt, text, 12),
    "mlp": (mlp, features, 32),
    "simulated": (Simulated, features, 2),
    "waiting": (Waiting, features, 2),
    "layers-512": (partial(layers, 512), partial(features, width=512), 8),
    "layers-1024": (partial(layers, 1024), partial(features, width=1024), 8),
    "gpt2": (gpt2, partial(text, symbols=50_257, context=1024), 8),
}
CLIP_NORMS = {"gpt2": 1.0}


def loss(model: nn.Module, batch: Batch) -> Tensor:
    return functional.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)


def note_gradient_bytes(model: nn.Module) -> None:
    Path("gradient-bytes").write_text(str(sum(p.nbytes for p in model.parameters())))


def workload(config: "flockstep.Config") -> "flockstep.Workload":
    import flockstep

    make_model, make_batch, size = MODELS[config["model"]]
    model = make_model()
    note_gradient_bytes(model)
    train = flockstep.data.Batches(lambda *_: make_batch(size), identity="random")
    return flockstep.Workload(
        model=model,
        optimizer=optimizer(model),
        train=train,
        loss=loss,
        clip_norm=CLIP_NORMS.get(config["model"]),
    )
