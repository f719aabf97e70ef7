"""`portable()` gives the imputer's own fills, with no torchimpute, or refuses by name."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from generators import gappy
from torch import nn

from torchimpute import Imputer
from torchimpute._core.rules.max_gap import MaxGap
from torchimpute._core.search.neighbors import Search
from torchimpute._estimators.column_mean import ColumnMean
from torchimpute._portable import lowering, portable, search
from torchimpute.module import fitted_of

RELEASE = Path(__file__).parents[1] / "releases/0.1.0"
NAN, MARKER = torch.nan, -99.1

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def mixed(rows, seed):
    """A category, a column over decades, and two plain ones."""
    x = gappy(rows, 4, seed=seed)
    x[:, 0], x[:, 1] = x[:, 0].sign().where(x[:, 0].isfinite(), NAN), (2 * x[:, 1]).exp()
    return x


def awkward_rows():
    x = mixed(30, seed=1)
    x[:6] = x.new_tensor(
        [
            [NAN, NAN, NAN, NAN],
            [7, NAN, 0.5, NAN],  # an unseen category
            [1, 2, MARKER, 0.1],
            [NAN, NAN, 1e4, 0.3],  # a wild value
            [1, NAN, NAN, NAN],  # half of the donors are as near
            [1, 2, 3, 4],
        ]
    )
    return torch.cat([x, mixed(300, seed=0)[:10]])


def assert_same(found, expected):
    exact = {"rtol": 1e-8, "atol": 1e-8} if expected.dtype == torch.float64 else {}
    torch.testing.assert_close(found, expected, **exact)


@pytest.fixture(scope="module")
def imputer():
    fitted = Imputer(categorical=[0], missing_values=MARKER, add_indicator=True).fit(mixed(300, 0))
    encoding = fitted_of(fitted).model.encoding
    assert encoding.log and encoding.outlier_bounds[1, 2] < 1e4
    return fitted.eval()


@pytest.fixture(scope="module")
def module(imputer):
    return imputer.portable(keep_rows=True)


@pytest.fixture(scope="module")
def program(module):
    free = [{0: torch.export.Dim("rows")}]
    by_columns = awkward_rows().T.contiguous().T  # as a frame's values lie
    return torch.export.export(module, (by_columns[:4],), dynamic_shapes=free)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_any_dtype_and_leading_shape(imputer, module, dtype):
    x = awkward_rows().to(dtype)
    for rows in (x, x[:1], x[:0], x[1], x.view(2, 4, 5, 4)):
        assert_same(module(rows), imputer(rows))


def test_gradients(imputer, module):
    x = awkward_rows()[6:30].requires_grad_()
    assert_same(*(torch.autograd.grad(fill(x).square().sum(), x)[0] for fill in (module, imputer)))


def test_in_onnx_runtime(imputer, program, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    exported = torch.onnx.export(program, f=tmp_path / "imputer.onnx", verbose=False)
    assert {node.domain for node in exported.model.graph} == {""}
    session, x = onnxruntime.InferenceSession(tmp_path / "imputer.onnx"), awkward_rows()
    for rows in (x, x[1:2], x[:7]):
        assert_same(torch.from_numpy(session.run(None, {"x": rows.numpy()})[0]), imputer(rows))


WITHOUT_THE_PACKAGE = """
import sys, torch
sys.modules["torchimpute"] = None  # any import of it now fails
fills = torch.export.load("program.pt2").module(), torch.load("module.pt", weights_only=False)
x = torch.load("x.pt")
torch.save([fill(rows) for fill in fills for rows in (x, x[1:2])], "filled.pt")
"""


def test_without_the_package(imputer, module, program, tmp_path):
    x = awkward_rows()
    torch.save(x, tmp_path / "x.pt")
    torch.save(nn.Sequential(module), tmp_path / "module.pt")
    torch.export.save(program, tmp_path / "program.pt2")
    subprocess.run([sys.executable, "-c", WITHOUT_THE_PACKAGE], cwd=tmp_path, check=True)
    for found, rows in zip(torch.load(tmp_path / "filled.pt"), [x, x[1:2]] * 2, strict=True):
        assert_same(found, imputer(rows))


@pytest.mark.parametrize(
    "options",
    [
        {"method": "knn", "weights": "uniform", "bounds": (-0.5, 0.5)},
        {"method": "lls", "n_neighbors": 5},
        {"method": "rlls", "standardize": False},
    ],
    ids=lambda options: options["method"],
)
def test_the_papers_methods(options):
    imputer, x = Imputer(**options).fit(gappy(80, 3)), gappy(40, 3, seed=1)
    assert_same(imputer.portable(keep_rows=True)(x), imputer(x))


def test_a_wide_table():
    imputer, x = Imputer(n_neighbors=8).fit(gappy(10, 24)), gappy(9, 24, seed=1)
    assert "column_neighbors" in [
        each.name for each in fitted_of(imputer).model.stages[0].estimators
    ]
    assert_same(imputer.portable(keep_rows=True)(x), imputer(x))


@pytest.mark.parametrize("keep_rows", [False, True])
def test_a_frame_with_many_levels_an_order_and_snap(keep_rows):
    x = gappy(900, 3)
    x[:, 0], x[:, 1:] = (100 * x[:, 0]).round(), (3 * x[:, 1:]).round()
    frame = pd.DataFrame(x.numpy(), columns=["town", "grade", "count"])
    frame["town"], frame["grade"] = pd.Categorical(frame["town"]), pd.Categorical(frame["grade"])
    options = {"categorical": ["town"], "ordinal": ["grade"], "snap": True}
    imputer = Imputer(**options, keep_rows=keep_rows or "auto").fit(frame[:800])
    assert (fitted_of(imputer).model.reference is not None) == keep_rows
    encoding = fitted_of(imputer).model.encoding
    assert encoding.ordinals and len(encoding.scored[0].table) > lowering.MOST_COMPARED
    for j, column in enumerate(imputer.columns[:2]):
        codes = pd.Index(column.categories).get_indexer(x[:, j].numpy())
        x[:, j] = torch.from_numpy(codes).double().where(x[:, j].isfinite(), NAN)
    module = imputer.portable(keep_rows=True)
    assert_same(module(x[700:]), imputer.eval()(x[700:]))
    assert module(torch.tensor([0.5, 1, NAN]))[2].isnan(), "a code that is not whole"


def test_snap_is_refused_where_it_keeps_a_total():
    x = gappy(100, 3, 0.1).round()
    x[:, 2] = x[:, 0] + x[:, 1]
    with pytest.raises(ValueError, match="cannot carry snap=True"):
        Imputer(snap=True).fit(x).portable()


def test_a_model_saved_by_0_1_0():
    results = np.load(RELEASE / "results.npz")
    found = Imputer.load(RELEASE / "auto.pt").portable(keep_rows=True)(
        torch.from_numpy(results["auto/x"])
    )
    np.testing.assert_allclose(found, results["auto/forward"], rtol=1e-7, atol=1e-7)


def test_a_fill_stays_inside_its_dtype():
    imputer = Imputer(method="knn").fit(torch.tensor([[1.0, 1e6, -1e6], [2.0, 2e6, -2e6]]))
    found = imputer.portable(keep_rows=True)(torch.tensor([1.0, NAN, NAN], dtype=torch.float16))
    assert found.tolist() == [1, 65504, -65504]


@pytest.mark.parametrize("k", [1, 20, 500])
def test_the_search_in_blocks_breaks_ties_alike(k, monkeypatch):
    monkeypatch.setattr(search, "BLOCK", 70)
    donors, x = gappy(500, 3, 0).round(), gappy(60, 3, seed=1).round()
    known, asked = gappy(500, 3, 0.5).isfinite(), (x.nan_to_num(), x.isfinite().double(), x.isnan())
    found, expected = (
        kind(donors, known, k)(*asked, 2**24) for kind in (search.BlockSearch, Search)
    )
    assert found.equal(expected)


@pytest.mark.parametrize("n", [1, 16, 17, 70])
def test_the_elimination(n):
    rows = torch.randn(3, n, 2 * n, dtype=torch.float64, generator=torch.Generator().manual_seed(n))
    matrices = rows @ rows.mT
    assert_same(lowering._inverse_root(matrices), torch.linalg.cholesky(matrices).inverse())


def test_a_row_with_an_infinite_value_keeps_its_gaps(module):
    x = torch.tensor([[1, NAN, torch.inf, 0], [1, NAN, 0, 0]])
    assert module(x)[:, 1].isnan().tolist() == [True, False]


def test_misuse(module):
    with pytest.raises(AssertionError, match="the 4 fitted columns"):
        module(torch.zeros(4, 8))
    with pytest.raises(AssertionError, match="not floating point"):
        module(torch.zeros(2, 4, dtype=torch.long))
    with pytest.raises(AssertionError, match="has been cast"):
        pickle.loads(pickle.dumps(module)).float()(awkward_rows().float())
    with pytest.raises(RuntimeError, match="not fitted"):
        Imputer().portable()


@pytest.mark.parametrize(
    "options",
    [
        {"time": True},
        {"group": 0},
        {"censored": "below"},
        {"n_neighbors": 40, "method": "rlls", "alpha": range(1, 2000)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_is_refused_by_name(options):
    x = gappy(60, 3).exp()
    x[:, 0] = torch.arange(60) % 5
    with pytest.raises(ValueError, match=f"cannot carry {next(iter(options))}="):
        Imputer(**options).fit(x).portable()


def test_an_unknown_part_is_refused(imputer, monkeypatch):
    fitted = fitted_of(imputer)
    (stage,) = fitted.model.stages
    ruled = stage.replace(rules=stage.rules.replace(max_gap=MaxGap(1, True, 1.0, False)))
    with pytest.raises(ValueError, match="cannot carry the model's 'max_gap'"):
        portable(fitted.replace(fitted.model.replace(stages=(ruled,))))
    monkeypatch.setattr(ColumnMean, "name", "forest")
    with pytest.raises(ValueError, match="cannot carry the model's 'forest'"):
        portable(fitted)
