"""No finished work is lost, and every worker runs the same code."""

import os
import signal

from cluster import Cluster, train, until

SOURCE = """
import os, pathlib, time, torch, flockstep
from scale import SCALE

def workload(config):
    model, kind = torch.nn.Linear(2, 1), config.get("kind", "")

    def loss(model, batch):
        if flockstep.context().step == 4:
            if kind == "stalls":
                pathlib.Path("stalled").touch()
                time.sleep(3600)
            if kind == "refuses":
                raise flockstep.UsageError("step 4 will not do")
            if kind == "prints":
                for stream in (1, 2):
                    os.dup2(os.open("/dev/full", os.O_WRONLY), stream)
                print("lost", flush=True)
        return SCALE * model(batch).square().mean()

    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    return flockstep.Workload(model=model, optimizer=optimizer, train=torch.randn(64, 2), loss=loss)
"""


def target(folder, scale=1):
    (folder / "job.py").write_text(SOURCE)
    (folder / "scale.py").write_text(f"SCALE = {scale}\n")
    return "job.py:workload"


def test_a_hangup_in_a_long_micro_batch_saves_the_last_commit(tmp_path, request):
    # Under nohup the run would ignore it too.
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, inherited))
    with Cluster(tmp_path, target(tmp_path), "--steps 9 --set kind=stalls") as run:
        until("the stall", (tmp_path / "stalled").exists)
        run.signal_all(signal.SIGHUP)
        run.finish(75)
    assert run.events("run_stopped", step=3, checkpoint=3)


def test_a_refusal_in_a_step_saves_and_is_not_retried(tmp_path):
    run = train(tmp_path, target(tmp_path), "--steps 9 --set kind=refuses", status=2)
    assert "step 4 will not do" in run.output
    assert run.events("checkpoint_saved", step=3)
    assert {event["worker"] for event in run.events("worker_joined")} == {0}


def test_training_outlasts_a_log_that_cannot_be_written(tmp_path):
    run = train(tmp_path, target(tmp_path), "--steps 5 --max-restarts 0 --set kind=prints")
    assert run.summary["steps"] == 5


def test_a_replacement_with_edited_code_is_refused_by_the_files_name(tmp_path):
    with Cluster(
        tmp_path, target(tmp_path), "--steps 99999999", placement="--device cpu --workers 2"
    ) as run:
        run.wait_for("worker_ready", worker=0)
        run.wait_for("worker_ready", worker=1)
        target(tmp_path, scale=200)
        os.kill(run.wait_for("worker_joined", worker=1)["pid"], signal.SIGKILL)
        assert "scale.py" in run.wait_for("worker_refused")["reason"]


def test_a_finished_run_says_that_edited_code_trained_nothing(tmp_path):
    train(tmp_path, target(tmp_path), "--steps 2")
    again = train(tmp_path, target(tmp_path, scale=200), "--steps 2")
    assert "changed since the last launch: scale.py" in again.output
    assert "nothing was trained" in again.output
    assert again.events("revision_recorded")
