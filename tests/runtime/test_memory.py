"""A call's working memory, as the allocators report it, stays inside `memory_limit`."""

import tracemalloc
from itertools import accumulate

import pytest
import torch
from generators import proteins, walks
from torch.profiler import ProfilerActivity, profile

from torchimpute import Imputer, functional

MIB = 2**20


def working_memory(call, device):
    """The most bytes that `call` holds on the device at once, less those of its result."""
    if torch.device(device).type == "cuda":
        call()  # the libraries keep their workspaces
        torch.cuda.reset_peak_memory_stats()
        result = call()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        tracemalloc.start()  # for NumPy and Numba
        result = call()
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = list(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
    del result
    return max(held) - held[-1] + peak - kept


def test_the_measure_sees_a_temporary(device):
    found = working_memory(lambda: torch.ones(4 * MIB, device=device)[:MIB].clone(), device)
    assert found == pytest.approx(16 * MIB, rel=0.01)


@pytest.mark.parametrize("method", ["auto", "rlls", "lls", "knn"])
@pytest.mark.parametrize(
    ("donors", "rows", "columns", "share"),
    [(30_000, 400, 4, 0.3), (300, 200, 24, 0.5), (70, 20, 300, 0.1)],
    ids=["tall", "sparse", "wide"],
)
def test_filling(route, method, donors, rows, columns, share):
    limit, device = 8 * MIB, route["device"]
    fitted = Imputer(method=method, **route).fit(walks(donors, columns, 0).to(device))
    imputer, x = Imputer(memory_limit=limit, **route), walks(rows, columns, share).to(device)
    imputer.load_state_dict(fitted.state_dict())
    imputer.sample(x[:3], 1)  # compiles any kernels
    assert working_memory(lambda: imputer.explain(x), device) <= limit
    assert working_memory(lambda: imputer.sample(x[:50], 40), device) <= limit


def test_replicates(device):
    x, limit = torch.from_numpy(2 ** proteins(4, 250).readings).to(device), 8 * MIB
    imputer = Imputer(censored="below", memory_limit=limit).fit(x)
    assert any("replicates" in key for key in imputer.state_dict())
    assert working_memory(lambda: imputer.explain(x), device) <= limit
    assert working_memory(lambda: imputer.sample(x[:50], 40), device) <= limit


def test_many_rows_with_one_gap_each(route):
    limit, device = 32 * MIB, route["device"]
    x = walks(200_000, 4, 0).to(device)
    imputer = Imputer(method="knn", memory_limit=limit, **route).fit(x[:20])
    x[torch.arange(len(x)), torch.arange(len(x)) % 4] = torch.nan
    imputer(x[:3])
    assert working_memory(lambda: imputer(x), device) <= limit


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "count"),
    [({"time": 3}, 80_000), ({"group": 4}, 80_000), ({"censored": "below", "group": 4}, 15_000)],
    ids=str,
)
def test_time_groups_and_limits_keep_to_it_and_change_no_fill(options, count):
    limit, rows = 24 * MIB, torch.arange(float(count))
    x = torch.column_stack([walks(len(rows), 3, 0.02).double(), rows, rows // 500])
    whole, imputer = Imputer(**options).fit(x[:1500]), Imputer(memory_limit=limit)
    imputer.load_state_dict(whole.state_dict())
    found = []
    assert working_memory(lambda: found.append(imputer(x)), "cpu") <= limit + 24 * len(x)
    torch.testing.assert_close(found[0], whole(x))


def test_fitting_needs_the_limit_and_a_few_copies_of_the_table(route):
    limit, x = 8 * MIB, walks(6000, 4, 0.05).to(route["device"])
    imputer = Imputer(memory_limit=limit, **route).fit(x[:40])
    assert working_memory(lambda: imputer.fit(x), route["device"]) <= limit + 8 * 8 * x.numel()


def test_fitting_many_columns_needs_more_copies():
    """On the kernels, since torch alone takes minutes under the profiler."""
    limit, x = 8 * MIB, walks(1000, 250, 0.05)
    imputer = Imputer(memory_limit=limit, backend="numba").fit(x[:, :4])
    assert working_memory(lambda: imputer.fit(x), "cpu") <= limit + 16 * 8 * x.numel()


@pytest.mark.parametrize("columns", [3, 200])
def test_functions(device, columns):
    x, limit = walks(700, columns, 0.2).to(device), 2 * MIB
    a = walks(600 * 12, columns, 0).to(device).view(600, 12, columns)
    for call in (
        lambda: functional.masked_distances(x, memory_limit=limit),
        lambda: functional.nearest_neighbors(x, n_neighbors=50, memory_limit=limit),
        lambda: functional.ridge_gcv(a, a[..., :2], memory_limit=limit),
    ):
        assert working_memory(call, device) <= limit
