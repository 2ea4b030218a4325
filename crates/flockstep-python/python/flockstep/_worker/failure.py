"""An exception, as the runtime shows it."""

import traceback

from flockstep._errors import UsageError
from flockstep._worker.channel import Message

_MOST_CHARACTERS = 12_000
# By name, as torch has moved and added these between its versions.
_DEVICE_FAILED, _OUT_OF_MEMORY = "AcceleratorError", ("OutOfMemoryError", "MemoryError")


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


def _traceback(error: BaseException) -> str:
    """It starts at the first frame that is not Flockstep's own, if there is one."""
    start = error.__traceback__
    while start and start.tb_frame.f_globals.get("__name__", "").startswith(
        ("flockstep._worker", "importlib")
    ):
        start = start.tb_next
    lines = traceback.format_exception(type(error), error, start or error.__traceback__)
    return f"Python raised an exception\n{''.join(lines).rstrip()}"
