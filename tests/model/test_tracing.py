"""`torch.compile` and `torch.export`."""

import subprocess
import sys

import pytest
import torch
from generators import gappy
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from torchimpute import Imputer


@pytest.fixture
def model(route):
    torch.compiler.reset()
    imputer = Imputer(add_indicator=True, bounds=(None, 2.0), **route).fit(gappy())
    return nn.Sequential(imputer, nn.Linear(8, 2).double()).to(route["device"])


def outcome(model, x, *more):
    x = x.clone().requires_grad_()
    y = model(x, *more)
    return y, torch.autograd.grad(y.square().sum(), x)[0]


def test_one_graph_serves_every_batch_size(model, route):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for rows in (11, 5, 9, 33):  # torch ties the first size to any equal size in the model
        x = gappy(rows, seed=rows).to(route["device"])
        torch.testing.assert_close(outcome(compiled, x), outcome(model, x))
    assert counter.frame_count == 1


def test_the_default_compiler(device):
    torch.compiler.reset()
    imputer = Imputer().fit(gappy()).to(device)
    compiled = torch.compile(imputer, fullgraph=True)
    for rows in (5, 9):
        x = gappy(rows, seed=rows).float().to(device)
        torch.testing.assert_close(outcome(compiled, x), outcome(imputer, x))


def test_a_compiled_layer_takes_masks_sees_a_new_fit_and_refuses_infinity(model):
    imputer, x = model[0], gappy(12, seed=1).view(3, 4, 4)
    compiled = torch.compile(imputer, fullgraph=True, backend="aot_eager")
    for seed in (2, 3):
        imputer.fit(gappy(50 + seed, seed=seed))
        assert compiled(x.nan_to_num(), ~x.isnan()).equal(imputer(x))
    with pytest.raises(ValueError, match="inf at row"):
        compiled(x.nan_to_num(torch.inf))


@pytest.mark.parametrize("strict", [False, True])
def test_export(model, route, strict, tmp_path):
    example, x = (gappy(rows, seed=rows).to(route["device"]) for rows in (5, 11))
    shapes = [{0: torch.export.Dim("rows")}]
    program = torch.export.export(model, (example,), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    for module in (program.module(), torch.export.load(tmp_path / "model.pt2").module()):
        torch.testing.assert_close(outcome(module, x), outcome(model, x))


def test_an_exported_program_runs_in_a_new_process(tmp_path):
    imputer, x = Imputer(method="knn").fit(gappy()), gappy(5, seed=1)
    torch.export.save(torch.export.export(imputer, (x,)), tmp_path / "model.pt2")
    torch.save([x, imputer(x)], tmp_path / "rows.pt")
    code = """
import torch, torchimpute
x, expected = torch.load("rows.pt")
assert torch.export.load("model.pt2").module()(x).equal(expected)
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
