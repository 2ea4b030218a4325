"""The device, and the settings of torch that a result depends on."""

import hashlib
import os
import platform
import random
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from flockstep._errors import UsageError
from flockstep._worker import codec
from flockstep._worker.channel import Message

try:
    from numpy.random import seed as _seed_numpy
except ImportError:
    _seed_numpy = None  # type: ignore[assignment]

_NOT_DETERMINISTIC = r"(?s).*(use_deterministic_algorithms|non-deterministic algorithm)"


def seed_host(seed: int) -> None:
    """Seeds Python's, NumPy's and torch's generators for the CPU."""
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if _seed_numpy is not None:
        _seed_numpy([seed & 0xFFFFFFFF, seed >> 32])


class Backend:
    def __init__(self, settings: Message) -> None:
        self.device = _find_device(settings["device"])
        self._bf16: bool = settings["precision"] != "f32"
        self._deterministic: str = settings["deterministic"]
        self.reproducible = self._deterministic != "off"
        """False once anything has run whose result may differ from one time to the next."""
        # Later versions do without it, and some of them parse it at every matrix product.
        if self.reproducible and torch.__version__ < "2.10":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.set_num_threads(settings["threads"])
        warn_only = self._deterministic == "warn"
        torch.use_deterministic_algorithms(self.reproducible, warn_only=warn_only)
        # It would add a pass over every new tensor, to hide reads that are bugs anyway.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

    def settle(self) -> None:
        """Overrides what the user's code has set."""
        if self._deterministic != "off":
            # Timing would choose other kernels on other workers.
            torch.backends.cudnn.benchmark = False
        if self._deterministic == "warn":
            self._watch_warnings()

    def seed_all(self, seed: int) -> None:
        """Seeds every device's generator, and starts none of the devices."""
        seed_host(seed)
        torch.manual_seed(seed)

    def seed(self, seed: int) -> None:
        # Not `torch.manual_seed`: it formats a traceback for each kind of device that is unused.
        seed_host(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16) if self._bf16 else nullcontext()

    def describe(self) -> Message:
        hardware, memory = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}", None
        serial = None
        if self.device.type == "cuda":
            hardware, memory = _gpu(self.device.index)
            uuid = getattr(torch.cuda.get_device_properties(self.device.index), "uuid", None)
            serial = uuid and f"GPU-{uuid}"
        name = f"{hardware}, torch {torch.__version__}"
        kind = f"{name}, arithmetic {_arithmetic(self.device)}"
        device = f"{self.device} ({name})"
        return {"device": device, "kind": kind, "serial": serial, "memory": memory}

    @contextmanager
    def insisting(self) -> Iterator[None]:
        """Some kernels, such as attention's, take their deterministic form only if they must."""
        insists = self._deterministic == "warn" and self.reproducible
        if insists:
            torch._C._set_deterministic_algorithms(True, warn_only=False)
        try:
            yield
        finally:
            if insists:
                torch._C._set_deterministic_algorithms(True, warn_only=True)

    def gives_way_to(self, error: RuntimeError) -> bool:
        """Stops `insisting` if `error` is that of a kernel with no deterministic form."""
        insisted = self._deterministic == "warn" and self.reproducible
        if gives_way := insisted and bool(re.match(_NOT_DETERMINISTIC, str(error))):
            self.not_reproducible(str(error).partition(", but you set")[0])
        return gives_way

    def not_reproducible(self, why: str) -> None:
        if self._deterministic == "strict":
            raise UsageError(f"{why} (--deterministic strict)")
        if self.reproducible:
            warnings.warn(f"the run is not reproducible: {why}", stacklevel=1)
        self.reproducible = False

    def _watch_warnings(self) -> None:
        """Notes torch's warning of a nondeterministic kernel, whatever the user has filtered."""
        show = warnings.showwarning

        def note(message: Warning | str, *place: Any, **options: Any) -> None:
            if re.match(_NOT_DETERMINISTIC, str(message)):
                self.reproducible = False
            show(message, *place, **options)

        warnings.filterwarnings("default", _NOT_DETERMINISTIC)
        warnings.showwarning = note


def survey() -> Message:
    gpus = [_gpu(index) for index in range(torch.cuda.device_count())]
    note = None if gpus else f"cuda: {_shortage(0)}"
    return {"backend": f"torch {torch.__version__}", "gpus": gpus, "note": note}


def _arithmetic(device: torch.device) -> str:
    """A hash of some results. Libraries choose their kernels by more than the hardware's name."""
    values = (torch.arange(1 << 15, device=device) * 7919 % 1009 / 1009 - 0.5).float()
    matrix, image = values.view(128, 256), values.view(2, 16, 32, 32)
    results = [
        matrix @ matrix.T,
        matrix[:5, :67] @ matrix[:67, :3],
        torch.nn.functional.conv2d(image, image.flatten()[:2304].view(16, 16, 3, 3)),
        matrix.softmax(1),
        values.tanh() + values.exp() + values.erf(),
        matrix.sum(1),
    ]
    return hashlib.sha256(b"".join(map(codec.raw, results))).hexdigest()[:8]


def _gpu(index: int) -> tuple[str, int]:
    properties = torch.cuda.get_device_properties(index)
    return properties.name, properties.total_memory


def _shortage(found: int) -> str:
    """Why there are no more than `found` CUDA devices, and what to do."""
    if not torch.version.cuda:
        return f"torch {torch.__version__} was built without CUDA; install a CUDA build of it"
    advice = "check the NVIDIA driver (nvidia-smi) and CUDA_VISIBLE_DEVICES"
    return f"torch {torch.__version__} finds {found} CUDA devices; {advice}"


def _find_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device(name)
    if not name.startswith("cuda"):
        raise UsageError(f"--device {name}: PyTorch workloads run on cpu or cuda[:N]")
    # Counting makes no CUDA context, so loaders can still be forked.
    index, found = torch.device(name).index or 0, torch.cuda.device_count()
    if index >= found:
        raise UsageError(f"--device {name}: {_shortage(found)}")
    return torch.device("cuda", index)
