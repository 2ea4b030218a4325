"""Times one round of the Burn `gpt` beside its peers, and prints one JSON object.

    burn.py FOLDER DEVICE MICRO_BATCHES SEQUENCES SIDE...

`FOLDER` is Cargo's `release`. The object has the median seconds of a step for each side, and under
`SIDE exported` the gradient bytes that each of ours moves to the host in a step.
"""

import json
import sys
import tempfile
from pathlib import Path

import gpu


def commands(folder: Path, device: str, parts: int, size: int, text: Path) -> dict[str, list[str]]:
    flags = f"run --run-dir . --steps 1000000 --device {device} --heartbeat-timeout 10m"
    flags += f" --micro-batches {parts} --micro-batch-size {size} --set"
    ours, examples = [folder / "gpt", *flags.split(), f"data={text}"], folder / "examples"
    sides: dict[str, list[object]] = {
        "ours": [*ours, "--workers", 1],
        "host": [*ours, "--workers", 1, "--exchange", "host"],
        "bf16": [*ours, "--workers", 1, "--precision", "bf16"],
        "two": [*ours, "--workers", 2, "--min-workers", 2],
        "plain": [examples / "plain_loop", device, text, parts, size],
        "main": [examples / "multi_device", "main", text, size],
        "sharded": [examples / "multi_device", "sharded", text, size],
        "pytorch": [*gpu.plain("gpt", "cuda", parts), "alike"],
    }
    return {side: list(map(str, command)) for side, command in sides.items()}


def measure(folder: Path, device: str, parts: int, size: int, sides: list[str]) -> dict[str, float]:
    with tempfile.NamedTemporaryFile() as text:
        # Times depend on the size of the alphabet, which is tiny Shakespeare's, not on the words.
        text.write(bytes(48 + (i + i * i // 97) % 65 for i in range(400_000)))
        text.flush()
        known = commands(folder, device, parts, size, Path(text.name))
        with gpu.warmed_up({side: known[side] for side in sides}, str(folder / "gpt")) as jobs:
            figures = gpu.take_turns(jobs)
            for side in {"ours", "host"} & jobs.keys():
                figures[f"{side} exported"] = jobs[side].exported_bytes()
    return figures


if __name__ == "__main__":
    folder, device, parts, size, *sides = sys.argv[1:]
    print(json.dumps(measure(Path(folder), device, int(parts), int(size), sides)))
