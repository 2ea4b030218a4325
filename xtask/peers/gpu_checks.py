"""Every check on a GPU, for a machine that has torch, pytest and safetensors, and no Rust.

    python xtask/peers/gpu_checks.py FOLDER [PART...]

`FOLDER` has the programs that `cargo xtask gather` builds. It runs the tests side by side, and then
one round of the `gpu` benchmark for PyTorch and one for Burn, or only the `PARTS` that are named.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import burn
import gpu
import train

ROOT, TESTS = train.HERE.parents[1], "crates/flockstep-python/tests/test_cuda.py"
# A test has up to three workers.
CORES_FOR_A_TEST = 2
PARTS = ["pytorch-tests", "burn-tests", "pytorch", "burn"]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-rs"]


def test(folder: Path, parts: list[str]) -> int:
    def run(command: list[str]) -> "subprocess.CompletedProcess[str]":
        programs = {"TEST_FLOCKSTEP": str(folder / "flockstep"), "TEST_PROGRAMS": str(folder)}
        environment = os.environ | programs
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    def listed(command: list[str]) -> list[str]:
        listing = run(command)
        if not (names := [line for line in listing.stdout.splitlines() if "::" in line]):
            sys.exit(f"{command} has found no test:\n{listing.stdout}{listing.stderr}")
        return [name.removesuffix(": test") for name in names]

    names = listed([*PYTEST, "--collect-only", TESTS]) if "pytorch-tests" in parts else []
    tests = [[*PYTEST, name] for name in names]
    for program in map(str, sorted((folder / "tests").iterdir())) if "burn-tests" in parts else ():
        tests += [[program, "--exact", name] for name in listed([program, "--list", "gpu::"])]
    failures = 0
    with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) // CORES_FOR_A_TEST, 1)) as pool:
        for done in as_completed([pool.submit(run, command) for command in tests]):
            result = done.result()
            name = result.args[-1]
            passed = result.returncode == 0 and "1 passed" in result.stdout
            print(f"passed: {name}" if passed else f"FAILED: {name}\n{result.stdout}", flush=True)
            failures += not passed
    return failures


def show(name: str, figures: dict[str, float]) -> None:
    def words(side: str, figure: float) -> str:
        time = f"{1e3 * figure:.1f} ms ({figure / figures['plain']:.2f})"
        return f"{side} {figure:.0f} B" if side.endswith("exported") else f"{side} {time}"

    print(f"{name}: {', '.join(words(*pair) for pair in figures.items())}", flush=True)


def main(folder: Path, parts: list[str]) -> int:
    if unknown := set(parts) - set(PARTS):
        sys.exit(f"there is no part {unknown.pop()}, only {', '.join(PARTS)}")
    failures = test(folder, parts)
    for model in ("mlp", "gpt", "gpt2") if "pytorch" in parts else ():
        show(f"PyTorch, {model}", gpu.measure(str(folder / "flockstep"), model, "cuda"))
    for device, more in (("cuda", ["bf16", "pytorch"]), ("wgpu", [])) if "burn" in parts else ():
        sides = ["ours", "host", "plain", *more]
        show(f"Burn on {device}", burn.measure(folder, device, gpu.MICRO_BATCHES, 12, sides))
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).absolute(), sys.argv[2:] or PARTS))
