"""Times one worker or a plain loop on a device, and prints each warm step's seconds as a JSON list.

gpu.py FLOCKSTEP|plain MODEL DEVICE MICRO_BATCHES
"""

import json
import sys

import train


def main(side: str, model: str, device: str, micro_batches: int) -> None:
    if side == "plain":
        script = str(train.HERE / "gpu_plain.py")
        command = [sys.executable, script, model, device, str(micro_batches)]
    else:
        # The plain loop takes the fastest kernels too.
        flags = ["--device", device, "--deterministic", "off"]
        command = [*train.command(side, model, 1, micro_batches), *flags]
    with train.launch(command, peer=side == "plain") as job:
        print(json.dumps(job.warm_steps()))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]))
