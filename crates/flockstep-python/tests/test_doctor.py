"""`flockstep doctor`, on one host and as a job."""

import re
import subprocess

from cluster import BINARY, PATIENCE_SECONDS, PYTHON, ranks

FLAGS = ["--python-exe", PYTHON, "--device", "cpu"]


def examine(commands):
    """Runs the ranks, and returns the status and the output of the first."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen(command, **options) for command in commands]
    outputs = [process.communicate(timeout=PATIENCE_SECONDS)[0] for process in processes]
    return processes[0].returncode, outputs[0]


def job(hosts, flags="", faults=None):
    """`faults` has the variables and the flags that set some ranks apart."""
    commands = []
    for number, (rank, own) in enumerate(ranks(hosts)):
        variables, more = (faults or {}).get(number, ([], ""))
        arguments = ["launch", "doctor", *FLAGS, *f"{own} {flags} {more}".split()]
        commands.append([*rank, *variables, BINARY, *arguments])
    return examine(commands)


def test_one_host_has_its_devices_and_both_forms_measured():
    status, output = examine([[BINARY, "doctor", *FLAGS]])
    assert status == 0, output
    assert re.search(r"cpu \(.*torch \d", output)
    for form in ("host", "gloo"):
        assert re.search(rf"^{form} +within .* 2 +[\d.]+ .B/s$", output, re.MULTILINE), output
    assert "There is no nccl" in output
    assert output.endswith("All is well.\n")


def test_a_rank_whose_library_is_broken_is_named_with_the_reason(tmp_path):
    subprocess.run([BINARY, "credentials", tmp_path / "keys"], check=True)
    flags = f"--credentials {tmp_path / 'keys'} --exchange-without-tls"
    status, output = job([1, 2, 3], flags, {2: (["GLOO_SOCKET_IFNAME=absent0"], "")})
    assert status == 1, output
    assert re.search(r"^gloo +between .*0\.1\) and .*0\.2\) .*B/s$", output, re.MULTILINE), output
    broken = [line for line in output.splitlines() if "is broken" in line]
    assert len(broken) == 3, output
    assert all("on rank 2" in line and "absent0" in line for line in broken)


def test_a_rank_without_torch_is_named_and_the_links_are_still_measured():
    status, output = job([1, 2], faults={1: ([], "--python-exe /absent/python")})
    assert status == 1, output
    assert re.search(r"rank 1 on .* is broken: .*/absent/python", output)
    assert re.search(r"^host +between .*B/s$", output, re.MULTILINE), output


def test_a_library_that_is_asked_for_and_missing_is_a_problem():
    status, output = examine([[BINARY, "doctor", *FLAGS, "--exchange", "nccl"]])
    assert status == 1, output
    assert "There is no nccl" in output
