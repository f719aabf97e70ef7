"""A Parquet data set on several ranks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from generators import numbers

from torchimpute._runtime import devices
from torchimpute.cli import learning

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")

MARKER = "--missing-values=d=-9"
DIES_IN_ITS_SECOND_PART = """
import os, signal, sys
from torchimpute.cli import main
from torchimpute.cli.filling import BatchFiller

def fill(self, *batch, fill=BatchFiller.fill):
    if os.environ["RANK"] == "1" and self.tally.rows:
        os.kill(os.getpid(), signal.SIGKILL)
    return fill(self, *batch)

BatchFiller.fill = fill
sys.exit(main())
"""


@pytest.fixture
def data(shell, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    for part in range(6):
        Path(f"in/site={part % 2}").mkdir(parents=True, exist_ok=True)
        frame = pd.DataFrame(numbers(30 + part, seed=part), columns=list("abcd"))
        frame.fillna({"d": -9}).to_parquet(f"in/site={part % 2}/{part}.parquet")


@pytest.fixture
def one_rank(data, monkeypatch):
    for name, value in {"RANK": 0, "WORLD_SIZE": 1, "MASTER_PORT": 0}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")


def torchrun(*program):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = ["fill", "in", "-o", "out", "--backend=torch", "--max-reference=100", MARKER]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run([*launch, *program, *job], capture_output=True, text=True, env=env)


def parts(folder):
    return {
        path.relative_to(folder): path.stat().st_ino for path in Path(folder).rglob("*.parquet")
    }


def test_a_rerun_finishes_what_a_killed_rank_left(shell, data):
    Path("dies.py").write_text(DIES_IN_ITS_SECOND_PART)
    killed = torchrun("dies.py")
    assert killed.returncode and "SIGKILL" in killed.stderr
    before = parts("out")
    assert 1 <= len(before) <= 4 and not Path("out/_SUCCESS").exists()
    assert list(Path("out").rglob(".*.tmp"))

    rerun = torchrun("-m", "torchimpute")
    assert rerun.returncode == 0, rerun.stderr
    assert rerun.stderr.count(f"written: {6 - len(before)}, done before: {len(before)}") == 1
    assert before.items() <= parts("out").items()
    assert Path("out/_SUCCESS").exists() and not list(Path("out").rglob(".*.tmp"))

    shell("fill", "in", "-o", "alone", "--backend=torch", "--max-reference=100", MARKER)
    assert parts("out").keys() == parts("in").keys()
    pd.testing.assert_frame_equal(pd.read_parquet("out"), pd.read_parquet("alone"), rtol=1e-9)


def test_parts_of_another_job_are_refused(shell, one_rank):
    def refused(*flags):
        return "another input, model or options" in shell.refuses("fill", "in", "-o", "out", *flags)

    shell("fit", "in", "-o", "first")
    shell("fit", "in", "-o", "second", "--method=knn")
    shell("fill", "in", "-o", "out", "--model=first")
    assert "done before: 6" in shell("fill", "in", "-o", "out", "--model=first").err
    assert refused("--model=second") and refused() and refused("--model=first", "--std")

    shutil.copy("out/site=0/0.parquet", "out/site=0/2.parquet")
    assert refused("--model=first")
    Path("out/site=0/2.parquet").unlink()
    assert "written: 1," in shell("fill", "in", "-o", "out", "--model=first").err

    (pd.read_parquet("in/site=1/5.parquet") + 1).to_parquet("in/site=1/5.parquet")
    assert refused("--model=first")
    shutil.rmtree("out")  # as the message advises
    assert "written: 6," in shell("fill", "in", "-o", "out", "--model=first").err


def test_a_single_file_is_spread_by_row_groups(shell, one_rank, monkeypatch):
    pd.read_parquet("in").to_parquet("one.parquet", row_group_size=50)
    shell("fill", "one.parquet", "-o", "out")
    monkeypatch.delenv("RANK")
    shell("fill", "one.parquet", "-o", "alone.parquet")
    assert len(parts("out")) == 4
    pd.testing.assert_frame_equal(pd.read_parquet("out"), pd.read_parquet("alone.parquet"))


def test_only_parquet_is_spread(shell, one_rank, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")  # as a scheduler sets it, for any program
    assert shell.fill("a,b\n1,2\n3,\n")[0] == "a,b\n1,2\n3,2\n"
    shell("fill", "in/site=0/0.parquet", "-o", "alone.parquet")
    assert Path("alone.parquet").is_file()
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    assert "without torchrun" in shell.refuses_text("a,b\n1,2\n3,\n")
    assert "without torchrun" in shell.refuses("fit", "in", "-o", "model")
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert "without torchrun" in shell.run("fill", "in", "-o", "out", "--group=site").err
    for name in ("TORCHELASTIC_RUN_ID", "RANK"):
        monkeypatch.delenv(name)
    shell("fill", "in", "-o", "out", "--group=site")
    assert pd.read_parquet("out").notna().all().all()


@pytest.fixture
def gpus(monkeypatch):
    """Four pretended GPUs. Gives the devices chosen, and those made current. The CPU works."""
    asked, current, device_for = [], [], learning.device_for

    def recording(flags, cells):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "device_count", lambda: 4)
            patch.setattr(torch.cuda, "set_device", lambda device: current.append(str(device)))
            patch.setattr(devices, "_gpu_speed", lambda backend, gpu: 1e9)
            asked.append(device_for(flags, cells))
        return "cpu"

    monkeypatch.setattr(learning, "device_for", recording)
    monkeypatch.setattr(learning, "check_options", lambda flags: None)
    return asked, current


@pytest.mark.parametrize(
    ("flag", "local_rank", "wanted"),
    [("auto", 2, 2), ("cuda", 3, 3), ("auto", 5, 1), ("cuda:0", 2, 0)],
)
def test_each_rank_fits_and_fills_on_its_own_gpu(
    shell, one_rank, gpus, monkeypatch, flag, local_rank, wanted
):
    monkeypatch.setattr(devices, "GPU_START_SECONDS", 0)
    monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    shell("fill", "in", "-o", "out", f"--device={flag}", "--method=knn")
    assert gpus == ([f"cuda:{wanted}"] * 2,) * 2


def test_the_device_follows_the_size_of_the_file_that_is_filled(shell, gpus, monkeypatch):
    monkeypatch.setattr(devices, "_cpu_speed", lambda backend: 1)
    monkeypatch.setattr(devices, "GPU_START_SECONDS", 1000 * devices.GFLOP_PER_CELL)
    pd.DataFrame(numbers(30)).add_prefix("x").to_csv("small.csv", index=False)
    pd.DataFrame(numbers(300)).add_prefix("x").to_csv("large.csv", index=False)
    shell("fit", "small.csv", "-o", "model", "--method=knn")
    for name in ("small.csv", "large.csv"):
        shell("fill", name, "-o", "out.csv", "--model=model")
    assert gpus == (["cpu", "cpu", "cuda:0"], [])
