"""The examples run, and print what they set out to show."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example"])

    def run(name):
        with torch.random.fork_rng(devices=[]):
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def figure(label, output):
    return float(re.search(rf"{label} +([\d.]+)", output)[1])


def test_quickstart(run):
    output = run("quickstart.py")
    assert figure("torchimpute", output) < figure("KNNImputer", output) < figure("mean", output)


def test_classifier(run):
    output = run("classifier.py")
    assert all(figure(name, output) > 0.85 for name in ("torchimpute", "KNNImputer", "mean"))


def test_pipeline(run):
    output = run("pipeline.py")
    assert all(figure(name, output) > 0.25 for name in ("LLSImputer", "KNNImputer"))


def test_intervals(run):
    assert 80 <= figure("cover", run("intervals.py")) <= 97


def test_multiple_imputation(run):
    pooled, whole = run("multiple_imputation.py").split("Without gaps")
    estimate, _, _, low, high = map(float, re.search(r"^bmi +(.*)", pooled, re.M)[1].split()[:5])
    assert low < figure("bmi", whole) < high and estimate > 0
    assert Path("draws.png").exists()


def test_lightning_to_onnx(run):
    output = run("lightning_to_onnx.py")
    assert re.findall(r"for (\d+) steps", output) == ["40", "80"]
    assert figure("accuracy", output) > 0.85
    assert figure("ONNX Runtime agrees on", output) == 100


def test_batches(run):
    assert 0.05 < figure("RMSE", run("batches.py")) < 0.1


def test_sensors(run):
    output = run("sensors.py")
    assert figure("torchimpute +RMSE", output) < figure("interpolation +RMSE", output) / 2
    assert Path("sensors.png").exists()


def test_detection_limit(run):
    output = run("detection_limit.py")
    assert figure("torchimpute +RMSE of the logs", output) < figure(
        "limit +RMSE of the logs", output
    )
    assert Path("detection-limit.png").exists()
