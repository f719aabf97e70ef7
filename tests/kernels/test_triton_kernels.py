"""The Triton kernels against the oracle: on a GPU, and on the CPU in Triton's interpreter.

Triton chooses its interpreter when it is imported, so test_triton_builds.py runs this file again
in a process of its own.
"""

import copy
import os

import numpy as np
import oracle
import pytest
import torch
from generators import curved, with_gaps
from mixtures import random_mixture

from torchimpute import Imputer, _kernels, impute
from torchimpute._core.linalg import ridge
from torchimpute._core.search import neighbors
from torchimpute._estimators.mixture.components import Components
from torchimpute._estimators.neighbors.local_ridge import LocalRidge
from torchimpute._kernels import cuda

DEVICE = torch.device("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda")
if DEVICE.type == "cuda" and not torch.cuda.is_available():
    pytest.skip("no CUDA device", allow_module_level=True)
pytest.importorskip("triton")
pytestmark = pytest.mark.without_numba

from torchimpute._kernels.triton import mixture as triton_mixture  # noqa: E402
from torchimpute._kernels.triton import ridge as triton_ridge  # noqa: E402
from torchimpute._kernels.triton import scan as triton_scan  # noqa: E402
from torchimpute._kernels.triton import search as triton_search  # noqa: E402
from torchimpute._kernels.triton import tiles as triton_tiles  # noqa: E402


def put(*arrays):
    return [None if array is None else torch.tensor(array, device=DEVICE) for array in arrays]


@pytest.fixture
def without(monkeypatch):
    """Take torch's version of a stage away, so that a pass is the kernel's own."""

    def remove(*names):
        homes = {
            "search": (neighbors.Search, "__call__"),
            "solve": (ridge, "resolve"),
            "estimate": (LocalRidge, "regress"),
            "mixture": (Components, "given"),
        }
        for name in names:
            monkeypatch.delattr(*homes[name])

    return remove


def question(rng, z, donors, known=0.7):
    wanted = rng.random(z.shape) < 0.25
    weights = rng.choice([0.25, 1.0], z.shape) * ~wanted
    known = rng.random(donors.shape) < known if known else None
    return z * ~wanted, weights, wanted, donors, known


def check_search(z, weights, wanted, donors, known, k, memory=2**26):
    found = triton_search.Search(*put(donors, known), k)(*put(z, weights, wanted), memory)
    for i, row in enumerate(found.tolist()):
        near = oracle.search(z[i], weights[i], wanted[i], donors, known, k)
        assert row == [*near, *[-1] * (k - len(near))]


def hard_table(kind, rng, count, width):
    x = rng.normal(size=(count, width))
    match kind:
        case "ties":
            return x.round()
        case "copies":
            return x[rng.integers(3, size=count)]
        case "clusters":  # far tighter than the product's rounding
            return x * 1e-5 + rng.choice([-300.0, 700.0], (count, 1))
        case "units":
            return x * np.logspace(-9, 0, width) + np.logspace(3, -3, width)
        case "wild":
            x[rng.integers(count, size=4), 0], x[1, 1] = 1e12, -1e12
            return x
        case "tiny":  # every distance is 0 in float32
            return x * 1e-30
        case "noise":  # some distances count as 0, and some do not
            return x * 1e-10
        case "constant":
            return np.ones_like(x)
    return x


@pytest.mark.parametrize(
    ("rows", "count", "width", "k", "known"),
    [
        (1, 1, 1, 1, 0),
        (5, 66, 3, 65, 0.5),
        (131, 517, 9, 3, 0),
        (9, 1500, 32, 65, 0.7),
        (9, 257, 33, 7, 0.05),
        (5, 130, 100, 5, 0.02),
        (3, 300, 2, 256, 0),
    ],
)
def test_search_at_awkward_shapes(without, rows, count, width, k, known):
    without("search")
    rng = np.random.default_rng(count)
    z, donors = rng.normal(size=(rows, width)), rng.normal(size=(count, width))
    check_search(*question(rng, z, donors, known), k)


@pytest.mark.parametrize(
    "kind", ["ties", "copies", "clusters", "units", "wild", "tiny", "noise", "constant"]
)
def test_search_is_exact_where_the_product_cannot_rank(without, kind):
    without("search")
    rng = np.random.default_rng(0)
    x = hard_table(kind, rng, 600, 4)
    check_search(*question(rng, x[:40], x[20:]), 6)


def test_search_in_slabs_and_little_memory(without, monkeypatch):
    """The donors go in three slabs, and the rows in two blocks."""
    monkeypatch.setattr(triton_search, "MOST_LAYERS", 4)
    without("search")
    rng = np.random.default_rng(0)
    x = hard_table("ties", rng, 1100, 5)
    check_search(*question(rng, x[:30], x), 3, memory=40_000)


def scanned(z, weights, donors, bins):
    z, weights, donors, known = put(z, weights, donors, None)
    frame = triton_scan.Frame.of(donors)
    packed = triton_scan.pack_donors(donors, known, frame, bins)
    rows, shifts = triton_scan.pack_rows(z, weights, None, frame)
    minima = triton_scan.scan(rows, shifts, packed, bins, 63 * (len(donors) > bins))
    minima = minima.view(torch.float32)[:, :2].double().cpu().numpy()
    return minima, shifts.double().cpu().numpy(), frame.centre.cpu().numpy()


@pytest.mark.parametrize("width", [3, 32, 128])
@pytest.mark.parametrize("kind", ["normal", "clusters", "units", "wild"])
def test_the_scan_errs_within_its_bound(kind, width):
    """On a GPU, this checks what `relative_error` assumes of the tensor cores' rounding."""
    rng = np.random.default_rng(width)
    x = hard_table(kind, rng, 128, width)
    z, weights, donors = x[:32], rng.random((32, width)), x
    minima, shifts, centre = scanned(z, weights, donors, bins=128)
    shift, slack = shifts[:, :1], shifts[:, 1:]
    scale = (shift - slack) / (weights * (z - centre) ** 2).sum(1, keepdims=True)
    usable = (shift > 2 * slack)[:, 0]  # elsewhere the row's unit cannot be read back
    truth = scale * (weights[:, None] * (z[:, None] - donors) ** 2).sum(2)
    within = (
        np.abs(minima[:, 0] - slack - truth) <= slack + triton_scan.relative_error(width) * truth
    )
    assert usable.any() and within[usable].all() and (minima >= 0).all()


@pytest.mark.parametrize("order", ["random", "sorted", "periodic"])
def test_few_bins_are_crowded_in_any_order_of_donors(order):
    rng = np.random.default_rng(0)
    steps = np.arange(4096.0)
    first = {"random": rng.permutation(steps), "sorted": steps, "periodic": steps % 128}[order]
    donors = (first / first.max())[:, None] + 1e-4 * rng.normal(size=(4096, 2))
    minima, _, _ = scanned(donors[::200], np.ones((21, 2)), donors, bins=128)
    limit = np.sort(minima[:, 0], 1)[:, 7:8]
    assert (minima[:, 1] <= limit).sum(1).mean() < 1


@pytest.mark.parametrize(
    ("k", "width", "targets"), [(20, 32, 7), (17, 3, 1), (2, 2, 2), (9, 1, 3), (70, 33, 2)]
)
def test_gcv_against_the_oracle(without, k, width, targets):
    without("solve")
    rng = np.random.default_rng(k)
    a = rng.normal(size=(5, k, width)) * np.logspace(0, -1, width)
    a[1, :, width // 2 + 1 :], a[2, :, -1] = 0, a[2, :, 0]
    b = a @ rng.normal(size=(width, targets)) + 0.3 * rng.normal(size=(5, k, targets))
    design, right, grid, count = put(a, b, np.logspace(-8, 1, 37), np.full(5, float(k)))
    slopes, alpha = ridge.ridge(
        design, right, None, grid, count, relative=True, soft=False, solver=triton_ridge.solve
    )
    expected = [oracle.ridge_gcv(*pair) for pair in zip(a, b, strict=True)]
    np.testing.assert_allclose(alpha[:, 0].cpu(), [each for _, each in expected], rtol=1e-9)
    np.testing.assert_allclose(slopes.cpu(), [each for each, _ in expected], atol=1e-6)


@pytest.mark.parametrize(
    ("method", "columns", "k"), [("rlls", 19, 7), ("rlls", 5, 17), ("knn", 4, 3)]
)
def test_published_methods_against_the_oracle(without, method, columns, k):
    without("search", "solve")
    x, reference = curved(1, 23, columns, 0.3), curved(2, 140, columns, 0)
    found = impute(x, reference, method=method, n_neighbors=k, backend="triton", device=DEVICE)
    np.testing.assert_allclose(found, oracle.published(x, reference, method, k)[0], atol=1e-6)


def learnt_and_filled(x, reference, without, gone, **keywords):
    """Torch fits, which the interpreter is too slow for, and the kernels fill."""
    x, reference = put(x, reference)
    plain, kernels = Imputer(backend="torch", **keywords).fit(reference), Imputer(backend="triton")
    expected, state = plain.explain(x), plain.state_dict()
    without(*gone)
    kernels.to(DEVICE).load_state_dict(state)
    return oracle.learnt(plain), expected, kernels.explain(x)


@pytest.mark.parametrize(("count", "width"), [(1, 1), (1, 9), (3, 2), (9, 7), (70, 35)])
def test_the_mixture_is_torchs(count, width):
    components, z, observed = random_mixture(count, width)
    asked = ~observed & observed.any(1, keepdim=True)
    found = triton_mixture.estimate(
        components.to(DEVICE), *put(z.numpy(), observed.numpy()), width, True
    )
    for own, expected in zip(found, components.estimate(z, observed, width, True), strict=True):
        torch.testing.assert_close(
            own.cpu().movedim(0, -2) * asked, expected.movedim(0, -2) * asked
        )


ALL = "search", "solve", "estimate", "mixture"


@pytest.mark.parametrize(
    ("count", "columns", "share", "options", "gone"),
    [
        (150, 18, 0.2, {}, ALL),
        (41, 4, 0.3, {}, ALL),  # the donors run out
        (131, 5, 0, {"n_neighbors": 17, "alpha": (0.1, 3.0)}, ALL),
        (100, 32, 0.2, {"n_neighbors": 24}, ALL),  # fewer neighbours than features, as in `fit`
        (60, 5, 0.2, {"n_neighbors": 2}, ALL),
        (11, 14, 0.1, {}, ("search", "solve", "estimate")),  # and no Gaussian
        (60, 9, 0.1, {"n_neighbors": 6, "alpha": (0.1, 3.0)}, ("search", "solve")),  # the dual
    ],
)
@pytest.mark.usefixtures("without_column_neighbors")
def test_default_method_against_the_oracle(without, count, columns, share, options, gone):
    reference = curved(2, count, columns, share)
    x = np.vstack([curved(1, 6, columns, 0.3), reference[:5], curved(3, 2, columns, 0.9)])
    learnt, expected, found = learnt_and_filled(x, reference, without, gone, **options)
    k = options.get("n_neighbors", 64)
    values, std, near = oracle.default(x, learnt, k, "alpha" not in options)
    np.testing.assert_array_equal(found.neighbors.cpu(), near)
    np.testing.assert_allclose(found.values.cpu(), values, atol=1e-6)
    np.testing.assert_allclose(found.std.cpu(), std, atol=1e-6)
    torch.testing.assert_close(found.alpha, expected.alpha, rtol=1e-6, atol=0, equal_nan=True)


def test_default_method_on_degenerate_rows(without):
    """Copies, categories, a constant column, an empty row, and a gap that one donor can fill."""
    reference = curved(2, 90, 6, 0.2).round()
    reference[30:60], reference[:, 2], reference[1:, 5] = reference[0], 7, np.nan
    reference[:2, 5] = 1, 2
    x = np.vstack([reference[:12], np.full(6, np.nan), [1, 1, 7, 1, 1, np.nan]])
    _, expected, found = learnt_and_filled(
        x, reference, without, ALL, n_neighbors=19, categorical=[1]
    )
    for name in ("neighbors", "fallback", "values", "std"):
        torch.testing.assert_close(getattr(found, name), getattr(expected, name))


def test_a_whole_call_fits_and_fills_as_torch_does():
    x = curved(3, 24, 3, 0.2)
    found, expected = (
        impute(x, n_neighbors=5, backend=backend, device=DEVICE) for backend in ("triton", "torch")
    )
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("k", [9, 40])  # past 32, the vote's products are transposed
def test_one_row_for_each_program_as_on_a_gpu(without, monkeypatch, k):
    monkeypatch.setattr(triton_tiles, "ROWS", 1)
    reference = curved(2, 60, 5, 0.3)
    _, expected, found = learnt_and_filled(reference[:3], reference, without, ALL, n_neighbors=k)
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize(("columns", "k"), [(130, 70), (2, 300)])
def test_sizes_past_the_kernels_go_to_torch(columns, k):
    x, reference = curved(1, 4, columns, 0.5), curved(2, 310, columns, 0)
    found = impute(x, reference, method="rlls", n_neighbors=k, backend="triton", device=DEVICE)
    np.testing.assert_allclose(found, oracle.published(x, reference, "rlls", k)[0], atol=1e-6)


def test_gradients_are_those_of_torch(tmp_path):
    Imputer(n_neighbors=9, backend="torch").fit(curved(2, 50, 4, 0.1)).save(tmp_path / "imputer")
    gradients = []
    for backend in ("triton", "torch"):
        x = put(curved(1, 5, 4, 0.4))[0].requires_grad_()
        Imputer.load(tmp_path / "imputer", backend=backend, device=DEVICE)(x).sum().backward()
        gradients.append(x.grad)
    assert (gradients[0][:, 0] != 1).any()
    torch.testing.assert_close(*gradients)


def degenerate_table():
    """Copies, a constant column, an exact total, an empty row, and a tight cluster far out."""
    x = curved(2, 70, 5, 0)
    x[::3] = 9 + x[::3] / 1000
    x[50:], x[:, 2], x[:, 4] = x[:20], 7, x[:, 0] + x[:, 1]
    x[10] = np.nan
    return with_gaps(x, 0.1)


@pytest.mark.filterwarnings("ignore::UserWarning", "error:the Triton")
@pytest.mark.parametrize("options", [{}, {"alpha": 1e-30}, {"method": "rlls"}], ids=str)
def test_the_check_of_auto_passes_sound_kernels_on_a_degenerate_table(monkeypatch, options):
    (x,) = put(degenerate_table())
    imputer = Imputer(n_neighbors=9, backend="torch", **options).fit(x)
    monkeypatch.setattr(cuda, "suits_triton", lambda device: True)
    guarded = cuda._guarded.__wrapped__(DEVICE)
    monkeypatch.setattr(_kernels, "choose", lambda *arguments: guarded)
    assert copy.deepcopy(imputer)(x).isfinite().all()
    assert guarded.kernels["solve"].checked
