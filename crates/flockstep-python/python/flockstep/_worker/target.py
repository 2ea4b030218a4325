"""Finds the function that `--python` names, and calls it."""

import hashlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from flockstep._config import Config
from flockstep._errors import UsageError
from flockstep._worker.channel import Message
from flockstep._workload import Workload


class Target:
    def __init__(self, text: str) -> None:
        place, _, name = text.rpartition(":")
        if not place or not name.isidentifier():
            raise UsageError(
                f"--python {text}: expected FILE:FUNCTION or module:function, "
                "such as train.py:workload"
            )
        is_file = place.endswith(".py") or os.sep in place
        self._module = _load_file(Path(place)) if is_file else _load_module(place)
        # The same for a file and for its module, wherever either lies.
        self.name = f"{Path(place).stem if is_file else place.rpartition('.')[2]}:{name}"
        function: Callable[[Config], object] | None = getattr(self._module, name, None)
        if not callable(function):
            raise UsageError(f"--python {text}: {place} has no function {name} ({self._hint()})")
        try:
            inspect.signature(function).bind(None)
        except TypeError:
            raise UsageError(f"--python {text}: {name} must take one argument, config") from None
        self._function = function

    def call(self, config: Config) -> Workload:
        workload = self._function(config)
        config._warm.update(key for key, cell in config._hot.items() if cell._was_read)
        if not isinstance(workload, Workload):
            found = type(workload).__name__
            raise UsageError(f"{self.name} must return a flockstep.Workload, not a {found}")
        return workload

    def code(self) -> str:
        """The user's own source files that are imported, each with its hash."""
        file = getattr(self._module, "__file__", None)
        # A module may come from an archive, or from this package.
        if file is None or not (own := Path(file).resolve()).is_file():
            return ""
        root = own.parents[self._module.__name__.count(".")]
        # Libraries may lie beneath the project's folder, or beside an installed workload.
        is_installed, package = is_library(own), self._module.__name__.partition(".")[0]
        files = {own}
        for name, module in list(sys.modules.items()):
            path = getattr(module, "__dict__", {}).get("__file__")
            if isinstance(path, str) and path.endswith(".py") and path.startswith((os.sep, ".")):
                is_ours = (
                    name.partition(".")[0] == package
                    if is_installed
                    else not is_library(Path(path))
                )
                if (
                    is_ours
                    and (found := Path(path).resolve()).is_relative_to(root)
                    and found.is_file()
                ):
                    files.add(found)
        return ", ".join(
            f"{path.relative_to(root)} {hashlib.sha256(path.read_bytes()).hexdigest()[:12]}"
            for path in sorted(files)
        )

    def settings_read(self, config: Config) -> list[Message]:
        """The keys that the workload has read, and those that a closure looks set to read later."""
        try:
            source = inspect.getsource(self._module)
        except (OSError, TypeError):
            source = ""
        for key in config.keys() - config._defaults.keys():
            if f'"{key}"' in source or f"'{key}'" in source:
                config.get(key)
        return [
            {
                "key": key,
                "default": _as_json(default),
                "binding": key in config._binding or key in config._hot,
                # A plain read of a hot setting would go stale, unless the workload is rebuilt.
                "warm": key in config._warm or (key in config._hot and key in config._binding),
                "hot": list(map(repr, config._hot[key]._range)) if key in config._hot else None,
            }
            for key, default in config._defaults.items()
        ]

    def _hint(self) -> str:
        own = [
            name
            for name, value in vars(self._module).items()
            if inspect.isfunction(value) and value.__module__ == self._module.__name__
        ]
        return f"it has {', '.join(own) or 'none'}"


def is_library(path: Path) -> bool:
    is_packaged = bool({"site-packages", "dist-packages"} & set(path.parts))
    return is_packaged or path.is_relative_to(Path(os.__file__).parent)


def _as_json(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return None


def _load_file(path: Path) -> ModuleType:
    """Runs the file as `python FILE` would, but not as `__main__`."""
    if not path.is_file():
        raise UsageError(f"--python: there is no file {path.absolute()}")
    path = path.absolute()
    sys.path.insert(0, str(path.resolve().parent))
    sys.argv = [str(path)]
    name = "__workload__" if path.stem in sys.modules else path.stem
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None, "a loader was given"
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _load_module(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(
            f"--python: {sys.executable} finds no module {name}, installed or in {Path.cwd()}; "
            "a file's name must end in .py"
        ) from None
