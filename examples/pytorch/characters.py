"""Predicts the next character in the lines of any text. It needs no download.

flockstep run --python examples/pytorch/characters.py:workload --set text=README.md --steps 100

While it trains, `flockstep patch` can change `smoothing` and `dropout`. `--init` needs the package
`safetensors`.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import flockstep
from flockstep import data

BYTES, WIDTH, LONGEST = 256, 32, 128


class Net(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, WIDTH)
        self.layers = nn.Sequential(
            # Padding on the left alone keeps later characters out of sight.
            nn.ConstantPad1d((3, 0), 0),
            nn.Conv1d(WIDTH, WIDTH, 4),
            nn.GELU(),
            nn.Dropout(dropout),
            nn.Conv1d(WIDTH, BYTES, 1),
        )

    def forward(self, inputs: Tensor) -> Tensor:
        """From bytes of `[batch, length]` to logits of `[batch, BYTES, length]`."""
        logits: Tensor = self.layers(self.embedding(inputs).transpose(1, 2))
        return logits


def encode(line: str) -> Tensor:
    return torch.tensor(list(f"\n{line}\n".encode()[:LONGEST]))


def collate(lines: list[Tensor]) -> tuple[Tensor, Tensor]:
    padded = pad_sequence(lines, batch_first=True, padding_value=-100)
    return padded[:, :-1].clamp(min=0), padded[:, 1:]


def workload(config: flockstep.Config) -> flockstep.Workload:
    model = Net(dropout=config.warm("dropout", 0.1))
    smoothing = config.hot("smoothing", 0.0, min=0, max=1)

    def loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> flockstep.Loss:
        inputs, targets = batch
        mean = cross_entropy(model(inputs), targets, label_smoothing=smoothing.value)
        return flockstep.Loss(mean=mean, count=(targets != -100).sum())

    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))

    return flockstep.Workload(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=config.get("lr", 0.01)),
        train=data.Sharded(config.path("text"), data.Lines(), transform=encode),
        collate=collate,
        loss=loss,
        state={"average": average},
        after_step=lambda model, step: average.update_parameters(model),
        export=lambda model, folder: torch.save(average.module.state_dict(), folder / "average.pt"),
    )
