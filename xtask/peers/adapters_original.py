"""Runs an example with the original trainer, and notes the time of each of its steps."""

import json
import os
import re
import sys
import time
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

if __name__ == "__main__":
    del sys.argv[0]
    if os.environ["RANK"] == "0":
        journal = Path("events.jsonl").open("a", buffering=1)  # noqa: SIM115

        def note(*_: object) -> None:
            print(json.dumps({"event": "step_committed", "time": time.time()}), file=journal)

        register_optimizer_step_post_hook(note)
    code = re.sub(r"^from flockstep\.", "from ", Path(sys.argv[0]).read_text(), flags=re.M)
    exec(compile(code, sys.argv[0], "exec"))
