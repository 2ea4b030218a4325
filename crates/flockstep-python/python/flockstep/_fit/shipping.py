"""Takes a function, and all that it refers to, from the caller's process to the workers.

This alone is pickled. It is code, as a workload's file is: it lies in a folder that only its user
can open, for the length of one launch, and no later launch reads it.
"""

import json
import marshal
import shutil
import sys
import tempfile
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from flockstep._config import Config
from flockstep._errors import UsageError
from flockstep._workload import Workload

PREFIX = ".fit-"
_ENTRY = """from functools import partial

from flockstep._fit.shipping import receive

workload = partial(receive, __file__)
"""
_ADVICE = "Give fit a function that builds the workload, and make that object inside it"


@contextmanager
def shipped(function: Callable[[Config], Workload], run_dir: Path) -> Iterator[str]:
    """Gives the value of `--python`. A worker on any host that has `run_dir` can load it."""
    run_dir.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=run_dir)).absolute()
    try:
        (folder / "fitted.py").write_text(_ENTRY)
        path = [str(Path(entry).absolute()) for entry in sys.path]
        (folder / "caller.json").write_text(json.dumps({"path": path, "argv": sys.argv}))
        try:
            torch.save((function, _switches()), folder / "function", pickle_module=_pickling())
        except (OSError, UsageError):
            raise
        except Exception as error:
            raise UsageError(
                f"the workers cannot be sent the workload: {error}. {_ADVICE}"
            ) from None
        yield f"{folder / 'fitted.py'}:workload"
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        # It is empty if the launch was refused.
        with suppress(OSError):
            run_dir.rmdir()


def receive(entry: str, config: Config) -> Workload:
    folder = Path(entry).parent
    caller = json.loads((folder / "caller.json").read_text())
    sys.path[:], sys.argv = caller["path"], caller["argv"]

    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=config.run.device)

    function, (dtype, precisions) = torch.load(folder / "function", place, weights_only=False)
    torch.set_default_dtype(dtype)
    for (owner, name), value in zip(_precisions(), precisions, strict=True):
        if getattr(owner, name) != value:
            setattr(owner, name, value)
    workload: Workload = function(config)
    # A value that the caller gave is part of the run, even if only the caller has read it.
    for key in config.keys() - config._defaults.keys():
        config.get(key)
    return workload


def _precisions() -> list[tuple[Any, str]]:
    name = "fp32_precision" if torch.__version__ >= "2.9" else "allow_tf32"
    return [(torch.backends.cuda.matmul, name), (torch.backends.cudnn, name)]


def _switches() -> tuple[torch.dtype, list[Any]]:
    """What a script may have set for all of torch."""
    return torch.get_default_dtype(), [getattr(owner, name) for owner, name in _precisions()]


def _pickling() -> Any:
    """A module for `torch.save`, which loses nothing that torch's own pickling would."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, Tensor) and (
                value._backward_hooks or value._post_accumulate_grad_hooks
            ):
                raise UsageError(f"a tensor's hooks cannot be sent to the workers. {_ADVICE}")
            if isinstance(value, types.CodeType):
                # With its file's name, which tracebacks and debuggers need.
                return marshal.loads, (marshal.dumps(value),)
            if isinstance(value, Optimizer) and type(value).__getstate__ is Optimizer.__getstate__:
                # A scheduler has put a wrapper in the place of `step`, only to warn.
                own = {name: held for name, held in vars(value).items() if name != "step"}
                return object.__new__, (type(value),), own
            return super().reducer_override(value)

    module = types.ModuleType("pickling")
    vars(module).update(Pickler=Pickler)
    return module
