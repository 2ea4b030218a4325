"""Runs that a script or a notebook starts, and debugging."""

import os
import shutil
import signal
import sqlite3
from pathlib import Path

import pytest
import torch
from torch import nn

import flockstep
import loops
from cluster import ROOT, Script
from local import regression

SETTINGS = {"device": "cpu", "workers": 1, "micro_batches": 2, "micro_batch_size": 4}


pytestmark = pytest.mark.usefixtures("as_a_user")


def test_fit_trains_the_callers_own_objects_and_returns_their_history(capsys):
    class Clamped(torch.optim.SGD):
        """As in a notebook, it can be imported from nowhere."""

        def __init__(self, parameters):
            super().__init__(parameters, 0.1, momentum=0.9)
            self.limit = 0.2

        def step(self):
            super().step()
            for parameter in self.param_groups[0]["params"]:
                parameter.data.clamp_(-self.limit, self.limit)

    model, events = nn.Linear(3, 3), []
    average = torch.optim.swa_utils.AveragedModel(model)
    workload = regression(
        model=model,
        optimizer=Clamped,
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5),
        validation=[(torch.ones(3), torch.ones(3))],
        state={"average": average},
        after_step=lambda model, _: average.update_parameters(model),
        on_event=events.append,
    )
    trained, history = flockstep.fit(workload, steps=4, eval_every=2, **SETTINGS)

    assert trained is model
    assert model.weight.abs().max() == 0.2
    assert (average.n_averaged, workload.lr_scheduler.last_epoch) == (4, 4)
    assert workload.optimizer.state[model.weight]["momentum_buffer"].any()
    assert [step["lr"] for step in history.steps] == [0.1, 0.1, 0.05, 0.05]
    assert [row["step"] for row in history.evaluations] == [2, 4]
    loss = (model(torch.ones(3)) - 1).square().mean().item()
    assert history.evaluations[-1]["loss"] == pytest.approx(loss)
    assert events[-1]["summary"] == history.summary
    assert history.summary["digest"] in capsys.readouterr().out
    assert history.run_dir == Path("runs/fit-1").absolute()
    assert not list(history.run_dir.glob(".fit-*"))


def test_a_function_is_fitted_with_its_settings_and_a_named_run_resumes():
    settings = SETTINGS | {"run_dir": "run", "set": {"dropout": 0.25}}
    flockstep.fit(loops.contrastive, steps=2, **settings)
    model, history = flockstep.fit(loops.contrastive, steps=3, **settings)
    assert [step["step"] for step in history.steps] == [1, 2, 3]
    assert (model[1].p, model.scale.item() != 2) == (0.25, True)
    with pytest.raises(flockstep.UsageError, match=r"set\.dropout is 0\.5"):
        flockstep.fit(loops.contrastive, steps=3, **settings | {"set": {"dropout": 0.5}})


def test_what_cannot_work_raises_and_leaves_no_run():
    hooked = regression()
    hooked.model.weight.register_hook(torch.neg)
    with open(__file__) as file:
        for workload, settings, words in [
            (regression(), {"wokers": 2}, "--wokers"),
            (hooked, {}, "hooks cannot be sent"),
            (regression(loss=lambda *_, waiting=(_ for _ in file): waiting), {}, "generator"),
        ]:
            with pytest.raises(flockstep.UsageError, match=words):
                flockstep.fit(workload, **SETTINGS | settings)
    assert not list(Path("runs").iterdir())


FAULTY = """
import sys, torch, flockstep

def loss(model, batch):
    print("in step", flockstep.context().step)
    if flockstep.context().step == 2:
        secret = 6 * 7
        breakpoint()
        return model(batch[0][:, :1])
    return model(batch[0]).mean()

model = torch.nn.Linear(3, 3)
data = torch.utils.data.TensorDataset(torch.ones(8, 3))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
workload = flockstep.Workload(model=model, optimizer=optimizer, train=data, loss=loss)
try:
    flockstep.fit(workload, steps=3, debug=True)
except flockstep.RunError as error:
    sys.exit(f"caught {error}")
"""


def test_debug_has_the_terminal_and_shows_only_the_users_frames(tmp_path):
    (tmp_path / "train.py").write_text(FAULTY)
    with Script(tmp_path, "train.py", keys="p 'the answer is %d' % secret\nc\n") as script:
        output = script.finish(1).output
    assert "in step 1" in output
    assert "the answer is 42" in output
    error = output.partition("caught ")[2]
    assert "shapes cannot be multiplied" in error
    files = [line.split('"')[1] for line in error.splitlines() if line.lstrip().startswith("File")]
    assert files == [str(tmp_path / "train.py")]


ENDLESS = """
import flockstep, loops
flockstep.fit(loops.gan, steps=10**9, workers=1)
"""


@pytest.mark.parametrize(
    ("stop", "status"),
    [(signal.SIGINT, -signal.SIGINT), (signal.SIGTERM, 75), (signal.SIGKILL, -signal.SIGKILL)],
)
def test_however_the_script_is_stopped_the_run_saves_and_ends(tmp_path, stop, status):
    (tmp_path / "train.py").write_text(ENDLESS)
    with Script(tmp_path, "train.py") as script:
        script.wait_for("step_committed")
        os.killpg(script.process.pid, stop)
        [stopped] = script.finish(status).events("run_stopped")
    assert stopped["checkpoint"] == stopped["step"] > 0


def test_the_example_with_its_own_arguments_sends_its_curves_to_mlflow(tmp_path):
    shutil.copy(ROOT / "examples/pytorch/tracked.py", tmp_path)
    with Script(tmp_path, "tracked.py --epochs 2") as script:
        steps = script.finish().summary["steps"]
    with sqlite3.connect(tmp_path / "mlflow.db") as store:
        counts = dict(store.execute("select key, count(*) from metrics group by key"))
    assert [counts[name] for name in ("loss", "lr", "grad_norm", "weight_norm")] == [steps] * 4
    assert counts["validation/f1"] == 2
