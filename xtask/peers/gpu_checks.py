"""Every check of PyTorch on a GPU, for a machine that has torch, pytest, safetensors and no Rust.

    python xtask/peers/gpu_checks.py FLOCKSTEP

It runs the CUDA tests side by side, and then one round of the `gpu` benchmark.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gpu
import train

ROOT, TESTS = train.HERE.parents[1], "crates/flockstep-python/tests/test_cuda.py"
# A test has up to three workers.
CORES_FOR_A_TEST = 2


def main(binary: str) -> int:
    def pytest(*arguments: str) -> "subprocess.CompletedProcess[str]":
        command = [sys.executable, "-m", "pytest", "-q", "-rs", *arguments]
        environment = os.environ | {"TEST_FLOCKSTEP": binary}
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    listing = pytest("--collect-only", TESTS)
    if not (tests := [line for line in listing.stdout.splitlines() if "::" in line]):
        sys.exit(f"no test was found:\n{listing.stdout}{listing.stderr}")
    failures = 0
    with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) // CORES_FOR_A_TEST, 1)) as pool:
        for test, result in zip(tests, pool.map(pytest, tests), strict=True):
            passed = result.returncode == 0 and "1 passed" in result.stdout
            print(f"passed: {test}" if passed else f"FAILED: {test}\n{result.stdout}", flush=True)
            failures += not passed
    for model in ("mlp", "gpt", "gpt2"):
        steps = gpu.measure(binary, model, "cuda")
        times = (f"{side} {1e3 * t:.1f} ms ({t / steps['plain']:.2f})" for side, t in steps.items())
        print(f"{model}: {', '.join(times)}", flush=True)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main(str(Path(sys.argv[1]).absolute())))
