"""The float32 screen and the k-d boxes save time, and never change a neighbour."""

import numpy as np
import oracle
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from torchimpute._core.search import neighbors, screen, shortlist, tree

K = 9


@pytest.fixture(params=["flat", "tree"])
def layout(request, monkeypatch):
    """Small tables take the routes of large ones, on a card too."""
    for least in "FEWEST_SCREENED", "SMALL_BATCH", "FEW_PAIRS":
        monkeypatch.setattr(neighbors, least, 0)
    if request.param == "tree":
        monkeypatch.setattr(shortlist, "FEWEST_PRUNED", 0)
        monkeypatch.setattr(tree, "MOST_BRANCHES", 1.0)
        monkeypatch.setattr(tree, "MOST_LEAVES", 0.6)  # so that some rows go each way


@pytest.fixture
def redone(monkeypatch):
    """The rows that no shortlist settled."""
    rows, by_groups = [], neighbors._by_groups
    monkeypatch.setattr(
        neighbors, "_by_groups", lambda z, *rest: rows.extend(z) or by_groups(z, *rest)
    )
    return rows


def table(kind, rng):
    x = rng.normal(size=(3001, 6))
    if kind == "clusters":  # far tighter than float32 resolves
        return x * 1e-3 + rng.choice([-30.0, 70.0], (len(x), 1))
    if kind == "wild":
        x[0] = 1e12
    if kind == "overflow":  # their squares are infinite in float32
        x[:3001:40, 0] = 1e25
    return {"ties": x.round(), "tiny": x * 1e-21, "huge": x * 1e11}.get(kind, x)


def question(donors, rng, rows=70):
    wanted = rng.random((rows, donors.shape[1])) < 0.2
    wanted[:, 0], wanted[:, 1] = True, False
    return donors[:rows] * ~wanted, rng.choice([0.25, 1.0], wanted.shape) * ~wanted, wanted


def check(donors, known, rows, device="cpu", memory=2**24):
    def tensor(array):
        return None if array is None else torch.tensor(array, device=device)

    found = neighbors.Search(tensor(donors), tensor(known), K)(*map(tensor, rows), memory)
    assert found.tolist() == [
        list(oracle.search(*row, donors, known, K)) for row in zip(*rows, strict=True)
    ]


@pytest.mark.parametrize("share", [1.0, 0.7, 0.1])
@pytest.mark.parametrize("kind", ["normal", "ties", "clusters", "tiny", "huge", "wild", "overflow"])
def test_neighbours_are_the_oracles(layout, redone, device, kind, share):
    rng = np.random.default_rng(0)
    donors = table(kind, rng)
    rows = question(donors, rng)
    check(donors, rng.random(donors.shape) < share if share < 1 else None, rows, device)
    if kind in ("normal", "overflow") and share > 0.5:
        assert len(redone) < 7
    if kind == "clusters":
        assert len(redone) > 20  # the cluster away from the centre


@pytest.mark.parametrize("count", [40, 127, 128, 129, 1024, 8192, 8193, 9216])
@pytest.mark.parametrize("memory", [2**15, 2**24])
def test_any_count_of_donors_and_little_memory(layout, count, memory):
    rng = np.random.default_rng(count)
    donors = rng.normal(size=(count, 3))
    check(donors, rng.random(donors.shape) < 0.8, question(donors, rng, 12), memory=memory)


def test_donors_that_qualify_only_far_away(layout):
    rng = np.random.default_rng(0)
    donors = rng.normal(size=(3000, 3))
    check(donors, np.repeat(donors[:, 1:2] > 0, 3, 1), question(donors, rng))


@pytest.fixture
def libraries():
    """Of a card's products and of the CPU's, with their precision put back afterwards."""
    both = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    before = [owner.fp32_precision for owner in (torch.backends, *both)]
    yield both
    torch.backends.fp32_precision, both[0].fp32_precision, both[1].fp32_precision = before


@pytest.mark.parametrize("setting", ["bf16", "autocast"])
def test_the_callers_precision_changes_no_neighbour(layout, redone, libraries, device, setting):
    if setting == "bf16":
        libraries[0].fp32_precision, libraries[1].fp32_precision = "tf32", "bf16"
    before = [library.fp32_precision for library in libraries]
    rng = np.random.default_rng(0)
    donors = rng.normal(size=(3000, 16)) + rng.choice([-9.0, 9.0], (3000, 1))
    with torch.autocast(device.type, torch.bfloat16, enabled=setting == "autocast"):
        check(donors, None, question(donors, rng), device)
    assert not redone
    assert [library.fp32_precision for library in libraries] == before


def test_a_product_is_made_again_if_the_precision_changed_under_it(libraries, monkeypatch):
    def interrupted(factors, terms, out):
        libraries[1].fp32_precision = "bf16"
        out.zero_()

    monkeypatch.setattr(torch, "mm", interrupted)
    assert screen.score_all(torch.ones(2, 3), torch.ones(3, 64)).eq(3).all()


@pytest.mark.parametrize("owner", [torch.backends, torch.backends.cuda.matmul], ids=["all", "cuda"])
def test_a_cards_product_minds_tf32_however_it_was_allowed(libraries, owner):
    assert screen._rounds_in_full(torch.device("cuda"))
    owner.fp32_precision = "tf32"
    assert not screen._rounds_in_full(torch.device("cuda"))


def test_ten_times_the_donors_cost_a_row_under_three_times_the_leaves(monkeypatch, redone):
    def counted(factors, terms, leaves):
        scanned[-1] += leaves.numel()
        return screen.score_leaves(factors, terms, leaves)

    monkeypatch.setattr(shortlist, "score_leaves", counted)
    monkeypatch.delattr(shortlist.Shortlister, "_scan_all")
    rng, scanned = np.random.default_rng(0), []
    for count in 33_000, 330_000:
        scanned.append(0)
        donors = np.tanh(rng.normal(size=(count, 3)) @ np.sin(np.arange(24.0) ** 2).reshape(3, 8))
        rows = map(torch.tensor, question(donors, rng))
        neighbors.Search(torch.tensor(donors), None, K)(*rows, 2**26)
    assert scanned[1] < 3 * scanned[0] and not redone


@pytest.mark.parametrize(
    ("kind", "width", "k"), [("ties", 2, 5), ("plane", 2, 5), ("plane", 6, 65), ("plane", 40, 20)]
)
@pytest.mark.parametrize(("memory", "count"), [(2**19, 12), (2**22, 150)])
def test_the_search_keeps_to_its_memory(layout, kind, width, k, memory, count):
    rng = np.random.default_rng(0)
    donors = rng.normal(size=(12_000, 2)) @ rng.normal(size=(2, width))
    donors = torch.tensor(np.sign(donors) if kind == "ties" else donors)
    search = neighbors.Search(donors, donors > -1, k)
    rows = [*map(torch.tensor, question(donors.numpy(), rng, count))]
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        search(*rows, memory)
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = np.cumsum([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
    assert held.max() <= memory
