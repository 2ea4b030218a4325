"""An exception, as the runtime shows it."""

import traceback
from pathlib import Path

from flockstep._errors import UsageError
from flockstep._worker.channel import Message
from flockstep._worker.target import is_library

_MOST_CHARACTERS = 12_000
# By name, as torch has moved and added these between its versions.
_DEVICE_FAILED, _OUT_OF_MEMORY = "AcceleratorError", ("OutOfMemoryError", "MemoryError")
_hides_libraries = False


class RemoteError(Exception):
    """A failure in a loader process, already described."""

    def __init__(self, description: Message) -> None:
        super().__init__(description["error"])
        self.description = description


def describe(error: BaseException) -> Message:
    if isinstance(error, RemoteError):
        return error.description
    ours = type(error).__module__.startswith("flockstep.")
    usage = isinstance(error, UsageError) or (ours and getattr(error, "usage", False) is True)
    text = str(error) if usage else _traceback(error)
    if type(error).__name__ == _DEVICE_FAILED:
        text = f"the device has failed, and this process cannot use it again. {text}"
    if len(text) > _MOST_CHARACTERS:
        text = f"{text[: _MOST_CHARACTERS // 2]}\n[...]\n{text[-_MOST_CHARACTERS // 2 :]}"
    return {"error": text.encode(errors="backslashreplace").decode(), "usage": usage}


def is_out_of_memory(error: BaseException) -> bool:
    on_host = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_host or type(error).__name__ in _OUT_OF_MEMORY


def hide_libraries() -> None:
    """From now on, a traceback has only the frames of the user's own files."""
    global _hides_libraries
    _hides_libraries = True


def _traceback(error: BaseException) -> str:
    """It leaves out Flockstep's own frames, unless there are no others."""
    told = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = told
    while link:
        link.stack[:] = [frame for frame in link.stack if _is_shown(frame.filename)] or link.stack
        link = link.__cause__ or link.__context__
    return f"Python raised an exception\n{''.join(told.format()).rstrip()}"


def _is_shown(file: str) -> bool:
    is_ours = Path(file).is_relative_to(Path(__file__).parents[1]) or file.startswith("<frozen ")
    return not is_ours and not (_hides_libraries and is_library(Path(file)))
