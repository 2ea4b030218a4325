"""Brings the trained state to the caller's own objects. Nothing on that way is pickled."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from flockstep._worker.codec import Decoder, Encoder, raw
from flockstep._worker.shares import is_hollow
from flockstep._workload import Stateful

_FILE = "state.safetensors"


def save(export: Path, parts: Mapping[str, Stateful]) -> None:
    from safetensors.torch import save_file

    encoder = Encoder()
    # A function, such as a schedule's, is code that the caller has.
    states = {
        name: {key: value for key, value in part.state_dict().items() if not callable(value)}
        for name, part in parts.items()
    }
    # No process has all of an optimizer that is shared out.
    states = {name: state for name, state in states.items() if not is_hollow(state)}
    form = json.dumps(encoder.encode(states, "state"))
    tensors = {name: t.to("cpu", copy=True).contiguous() for name, t in encoder.tensors.items()}
    save_file(
        tensors | {"": torch.frombuffer(bytearray(form.encode()), dtype=torch.uint8)},
        export / _FILE,
    )


def load(run_dir: Path, parts: Mapping[str, Stateful]) -> None:
    from safetensors.torch import load_file

    tensors = load_file(run_dir / "export" / _FILE)
    states = Decoder(tensors.__getitem__).decode(json.loads(bytes(raw(tensors[""]))))
    for name in (name for name in parts if name in states):
        parts[name].load_state_dict(states[name])


def load_weights(model: nn.Module, run_dir: Path) -> None:
    from safetensors.torch import load_file

    saved = load_file(run_dir / "model.safetensors")
    # The file has a tied tensor once, and no name from `torch.compile`.
    names = {name: name.replace("_orig_mod.", "") for name in model.state_dict()}
    own = {name: saved[plain] for name, plain in names.items() if plain in saved}
    model.load_state_dict(own, strict=False)
