"""However a job of the GPU benchmark goes wrong, it shows as a failure and loses nothing."""

import json
import os
import signal
import time
import warnings

import pytest
import supervisor
from supervisor import Job

pytestmark = pytest.mark.without_numba


def is_killed(path):
    yield {"rows": 1}
    os.kill(os.getpid(), signal.SIGTERM)


def exits_with_0(path):
    yield {"rows": 1}
    os._exit(0)


def hangs(path):
    yield {"rows": 1}
    time.sleep(600)


def raises(path):
    yield {"rows": 1}
    raise ValueError("no such kernel")


def falls_back(path):
    yield {"rows": 1}
    warnings.warn("the kernel failed", RuntimeWarning, stacklevel=1)


def is_wrong(path):
    yield {"rows": 1}
    yield {"failure": "off by 1"}
    yield {"rows": 2}


def reads_the_file(path):
    warnings.warn("only a remark about the table", UserWarning, stacklevel=1)
    yield {"rows": 1}
    while not (records := json.loads(path.read_text()))["reads_the_file"]["results"][1:]:
        time.sleep(0.01)
    yield {name: record["status"] for name, record in records.items()}


def passes(path):
    yield {"rows": 1}


def run(jobs, folder, seconds=300):
    path = folder / "results.json"
    return supervisor.run(jobs, path, path, seconds), json.loads(path.read_text())


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (is_killed, "its process ended with status"),
        (exits_with_0, "its process ended with status 0"),
        (hangs, "stopped after 1 s"),
        (raises, "ValueError: no such kernel"),
        (falls_back, "the kernel failed"),
        (is_wrong, "off by 1"),
    ],
)
def test_a_failure_keeps_its_results_and_stops_no_other_job(tmp_path, function, reason):
    jobs = [Job(passes, 60), Job(function, 1 if function is hangs else 60), Job(reads_the_file, 60)]
    passed, records = run(jobs, tmp_path)
    assert not passed
    first, failed, last = records.values()
    assert failed["status"].startswith(f"FAILED: {reason}") and failed["results"][0] == {"rows": 1}
    assert first["status"] == last["status"] == "passed"


def test_the_file_counts_a_job_as_failed_until_it_has_passed(tmp_path):
    passed, records = run([Job(reads_the_file, 60), Job(passes, 60)], tmp_path)
    assert passed
    assert records["reads_the_file"]["results"][-1] == {
        "reads_the_file": "FAILED: not finished",
        "passes": "FAILED: not started",
    }


def test_the_whole_run_ends_on_time(tmp_path):
    start = time.monotonic()
    passed, records = run([Job(hangs, 600), Job(passes, 600)], tmp_path, seconds=1)
    assert not passed and time.monotonic() - start < 30
    statuses = [record["status"] for record in records.values()]
    assert statuses == ["FAILED: stopped after 1 s", "FAILED: not started"]
