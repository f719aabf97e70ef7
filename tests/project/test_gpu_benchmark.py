"""benchmarks/gpu.py, in the form that needs no GPU."""

import json
import os
import subprocess
import sys

import gpu
import pytest
import torch

ORDER = ["agreement", "default", "graph", "layer"]


def test_every_job_passes_on_the_cpu(tmp_path):
    command = [sys.executable, gpu.__file__, "--device", "cpu", "--small", "--out", tmp_path]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    records = json.loads((tmp_path / "results.json").read_text())
    assert list(records) == [job.name for job in gpu.JOBS] and list(records)[:4] == ORDER
    assert {record["status"] for record in records.values()} == {"passed"}
    for name in ORDER:
        results = records[name]["results"]
        assert any("oracle" in each.get("what", "") for each in results)
        assert any(each.get("seconds", 0) > 0 for each in results)
    assert "aten::" in (tmp_path / "profile-default.txt").read_text()


@pytest.mark.without_numba
def test_without_a_card_it_refuses(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--out", str(tmp_path)])
    with pytest.raises(SystemExit, match="2"):
        gpu.main()
    assert "no CUDA device" in capsys.readouterr().err


@pytest.mark.without_numba
@pytest.mark.parametrize("error", [2.0, torch.nan])
def test_a_wrong_fill_is_a_failure(error):
    truth = torch.randn(50, 4, generator=torch.Generator().manual_seed(0))
    x = truth.masked_fill(truth > 1, torch.nan)
    assert "failure" not in gpu.compared("", truth, truth) | gpu.accuracy(truth, truth, x)
    assert "failure" in gpu.compared("", truth + error / 1000, truth)
    assert "failure" in gpu.accuracy(truth + error, truth, x)
