"""What keeps a GPU busy and its answers right, checked on fake tensors and on any real device."""

from contextlib import contextmanager

import pytest
import torch
from generators import proteins, walks
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchimpute import Imputer, _kernels, evaluate, functional, impute
from torchimpute._core.backend import Backend
from torchimpute._core.batch import Batch
from torchimpute._core.linalg import cholesky, resolvent
from torchimpute._core.runner import Runner
from torchimpute._core.search import neighbors, shortlist, tree
from torchimpute._kernels import cuda
from torchimpute._model.fit import fit
from torchimpute._model.predict import _explain
from torchimpute._options import Options
from torchimpute._runtime import chunks
from torchimpute._tables import reading

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
META = torch.device("meta")  # stands in for CUDA, which a CPU build of torch cannot fake
# On CUDA, each of these waits for the host or visits a batch's matrices one at a time.
SLOW = "svd", "eig", "_qr", "lstsq", "pinv", "check_errors", "cholesky_solve", "cholesky_inverse"

# These raise on CUDA under `torch.use_deterministic_algorithms(True)`, in some torch from 2.11 on.
RAISING = {"histc", "put", "put_", "kthvalue", "median.dim", "nanmedian.dim"}
READS = "_local_scalar_dense", "nonzero", "masked_select", "unique"


class Calls(TorchDispatchMode):
    """The name and the tensors of each operation, other than a view or an allocation."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = str(operation)
        if name.startswith("aten") and not operation.is_view and "empty" not in name:
            self.made.append((name, [a for a in tree_leaves(args) if torch.is_tensor(a)]))
        return operation(*args, **kwargs or {})


def fill(stage, chunk):
    return [stage.fill(chunk, stage.predict(chunk))]


def explain(stage, chunk):
    return _explain(stage, chunk, leaves=True)


@pytest.fixture(params=["torch", "triton"])
def faked(request, monkeypatch):
    """Run chunks of fake rows through a back end, and return the calls that the work made."""
    calls, backend = Calls(), Backend()
    if request.param == "triton":
        triton, backend = pytest.importorskip("triton"), cuda._kernels()

        def launch(kernel, *arguments, **settings):
            tensors = [a for a in arguments if torch.is_tensor(a)]
            assert all(tensor.is_contiguous() for tensor in tensors)
            calls.made.append((kernel.__name__, tensors))

        monkeypatch.setattr(triton.JITFunction, "run", launch)

    def run(table, options, step=explain, rows=700, memory=2**24):
        options = Options(memory_limit=memory, **options)
        table = reading.prepare(table, None, options, "x")
        table, categorical, options = table.x, table.categorical, table.options
        (learnt,) = fit(Batch(table), categorical, None, options, Backend())[0].stages
        mode = FakeTensorMode(allow_non_fake_inputs=True)
        x = mode.from_tensor(table.new_empty(rows, table.shape[1], device=META))
        stage = learnt.map(lambda tensor: mode.from_tensor(tensor.to(META)))
        runner = Runner(stage, options, backend)
        with mode:
            stage.estimators[-1].warm_up(backend)
        calls.made.clear()  # the donors are packed once, and not for each chunk

        def work(x, n_gaps, memory):
            with mode, calls:
                return step(stage, runner.encode(Batch(x), n_gaps, memory, step is explain))

        plan = chunks.Plan.of(torch.full((rows,), 3))
        for _, results in chunks.run_chunks(work, [x], plan, runner.row_bytes, options, META):
            assert all(result.device == META for result in results)
        return calls.made

    run.backend = request.param
    return run


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        (5, {}),
        (5, {"categorical": [0], "alpha": 0.5}),
        (5, {"ordinal": [0], "categorical": [1]}),  # of many levels
        (70, {"n_neighbors": 40}),
        (40, {"method": "rlls", "n_neighbors": 35}),
        (5, {"method": "lls"}),
        (5, {"method": "knn"}),
    ],
    ids=str,
)
def test_the_chunk_loop_stays_on_the_device(faked, columns, options):
    """A fake tensor raises if it is read, or if a shape depends on its values."""
    made = faked(walks(60, columns, 0.1 / columns), options, rows=40, memory=2**23)
    assert {tensor.device for _, tensors in made for tensor in tensors} == {META}
    assert not [name for name, _ in made if any(slow in name for slow in SLOW)]
    assert ("_scan" in dict(made)) == (faked.backend == "triton")


def test_exact_matches_stay_on_the_device(faked):
    factors = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))[torch.arange(600) % 12]
    table = factors + walks(600, 4) * torch.tensor([0, 0, 0, 1])
    made = faked(table, {"keep_rows": False}, rows=40)
    assert any("searchsorted" in name for name, _ in made)
    assert {tensor.device for _, tensors in made for tensor in tensors} == {META}


@pytest.mark.parametrize("count", [50_000, 1_000_000])
def test_a_layers_batch_never_asks_the_host_however_many_the_donors(count):
    with FakeTensorMode():
        donors = torch.empty(count, 8, dtype=torch.float64, device=META)
        search, z = neighbors.Search(donors, donors > 0, 65), donors[:1024]
        assert search(z, z, z > 0, 2**32).shape == (1024, 65)


def test_a_large_batch_is_screened_in_float32_with_few_reads(monkeypatch):
    """Real tensors take a card's route. One that was made without a device would be on META."""
    table = walks(40_000, 4, 0).double()
    wanted = torch.arange(4) == torch.arange(2000)[:, None] % 4
    rows = table[:2000] * ~wanted, (~wanted).double(), wanted
    expected = neighbors.Search(table, table > -9, 10)(*rows, 2**30)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(tree, "MOST_LEAVES", 0.05)  # so that some rows go each way
    with META:
        search = neighbors.Search(table, table > -9, 10)
        with Calls() as calls:
            assert torch.equal(search(*rows, 2**32), expected)
    products = [tensors[1] for name, tensors in calls.made if name.startswith("aten.mm.")]
    assert {terms.dtype for terms in products if terms.numel() > 1000} == {torch.float32}
    assert any("embedding_bag" in name for name, _ in calls.made)
    assert sum(any(read in name for read in READS) for name, _ in calls.made) <= 10
    assert len(calls.made) < 1000


def test_a_batch_large_enough_to_tridiagonalize_stays_on_the_device():
    with FakeTensorMode():
        gram, right = torch.empty(9, 5, 5, device=META), torch.empty(9, 5, 2, device=META)
        path = resolvent.by_tridiagonal(gram, right, torch.empty(9, 3, device=META))
        assert path.mix(path.fit).shape == right.shape


def test_the_fake_run_would_see_a_read(faked):
    with pytest.raises((DataDependentOutputException, RuntimeError), match=r"local_scalar|item"):
        faked(walks(30, 3), {}, lambda _, chunk: [chunk.z * chunk.z.sum().item()])


@pytest.mark.parametrize("faked", ["triton"], indirect=True)
def test_a_layers_batch_takes_few_calls(faked):
    made = [
        name
        for name, _ in faked(walks(300, 32), {"keep_rows": True}, fill, rows=1024, memory=2**33)
    ]
    assert sum(not name.startswith("aten") for name in made) == 10
    assert len(made) <= 75


def test_fitting_calls_no_slow_solver(device):
    with Calls() as calls:
        Imputer(backend="torch").fit(walks(20, 6).to(device))
    assert any("cholesky_ex" in name for name, _ in calls.made)
    assert not [name for name, _ in calls.made if any(slow in name for slow in SLOW)]


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)  # which also fills new tensors with NaN
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def nondeterministic(name, tensors):
    _, operation, overload = name.split(".")
    if operation in ("cumsum", "cumsum_"):
        return tensors[0].is_floating_point()
    if operation == "bincount":
        return len(tensors) > 1  # it has weights
    return bool({operation, f"{operation}.{overload}"} & RAISING)


@pytest.mark.parametrize("method", ["auto", "rlls", "lls", "knn"])
@pytest.mark.parametrize("call", ["fit", "forward", "backward", "explain", "sample"])
def test_deterministic_mode_has_nothing_to_refuse(monkeypatch, device, method, call):
    monkeypatch.setattr(neighbors, "FEWEST_SCREENED", 0)
    monkeypatch.setattr(shortlist, "FEWEST_PRUNED", 0)
    x = walks(260, 5, 0.05).to(device)
    x[:, 0] = x[:, 0].sign().where(~x[:, 0].isnan(), torch.nan)
    layer = Imputer(method=method, categorical=[0], n_neighbors=8, backend="torch").fit(x)
    work = {
        "backward": lambda x: layer(x.requires_grad_()).sum().backward(),
        "sample": lambda x: layer.sample(x, 2),
    }.get(call) or getattr(layer, call)
    with deterministic():
        with Calls() as calls:
            work(x)
        assert layer(x).isfinite().all()
    assert not {name for name, tensors in calls.made if nondeterministic(name, tensors)}


def with_every_part():
    """A category and its code, many levels, an order, a heap, decades, a total, a time, a unit."""
    f = walks(120, 6, 0).double()
    kind, steps = f[:, 0].sign(), torch.arange(120.0)
    levels, heap = (8 * f[:, 1]).round().clamp(-10, 10), f[:, 2].relu()
    columns = kind, 7 * kind, levels, f[:, 3].round(), heap, (2 * f[:, 4]).exp(), f[:, 5]
    x = torch.stack([*columns, heap + f[:, 5]], 1)
    x[torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) < 0.1] = torch.nan
    return torch.column_stack([x, steps // 3, steps % 3])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"snap": True, "missing_values": -99},
        {"time": 8, "group": 9, "max_gap": 5},
        {"time": 8, "causal": True},
        {"censored": {5: "below"}, "group": 9},
        {"max_reference": 40, "wide": True},
    ],
    ids=str,
)
def test_every_part_names_its_device_and_suits_deterministic_mode(device, options):
    """A tensor that was made without a device would be on META, and could not meet the others."""
    x, options = with_every_part(), dict(options)
    x = torch.cat([x, walks(120, 30)], 1) if options.pop("wide", False) else x
    x, rows = x.to(device), torch.arange(len(x), device=device)
    layer = Imputer(categorical=[0, 2], ordinal=[3], backend="torch", **options)
    expected, generator = layer.fit(x)(x, rows=rows), torch.Generator().manual_seed(0)
    with deterministic(), META, Calls() as calls:
        found = layer.fit(x).explain(x, rows=rows).values
        layer.sample(x, 2, generator=generator)
        layer.encode(x.requires_grad_()).numbers.nansum().backward()
    torch.testing.assert_close(found, expected, equal_nan=True)
    assert not {name for name, tensors in calls.made if nondeterministic(name, tensors)}


class Hazards(TorchDispatchMode):
    """The operations that are right on a CPU, and wrong or very slow on CUDA."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, x = str(operation).split(".")[1].strip("_"), args[0] if args else None
        if name in SORTING and x.is_floating_point() and x.isnan().any():
            self.found.add(f"{name} of NaN")  # it comes first or last by its sign bit
        if name in SCANS and x.ndim > 1 and args[1] % x.ndim < x.ndim - 1 and x.shape[args[1]] > 8:
            self.found.add(f"{name} along an outer axis")
        return operation(*args, **kwargs or {})


SORTING = {"sort", "argsort", "topk", "unique2", "median", "kthvalue", "mode", "searchsorted"}
SCANS = {"cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"}


def test_the_hazards_would_be_seen():
    with Hazards() as hazards:
        torch.full((9, 2), torch.nan).cumsum(0).nanquantile(0.5, 0)
    assert hazards.found == {"sort of NaN", "cumsum along an outer axis"}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [{"snap": True}, {"time": 8, "group": 9, "max_gap": 5}, {"censored": {5: "below"}, "group": 9}],
    ids=str,
)
def test_no_nan_is_sorted_and_no_scan_runs_down_the_rows(options):
    x = with_every_part()
    x[5::9, 8] = torch.nan
    options = {"categorical": [0, 2], "ordinal": [3], "backend": "torch", **options}
    with Hazards() as hazards:
        layer = Imputer(**options).fit(x)
        layer.sample(x, 2), layer.encode(x), evaluate(x, **options)
        functional.nearest_neighbors(x)
    assert not hazards.found


def test_replicates_name_their_device_and_sort_no_nan(device):
    x, layer = (
        torch.from_numpy(2 ** proteins(3, 200).readings).to(device),
        Imputer(censored="below"),
    )
    generator = torch.Generator().manual_seed(0)
    with deterministic(), META, Hazards() as hazards:
        layer.fit(x).explain(x), layer.sample(x, 2, generator=generator)
    assert any("replicates" in key for key in layer.state_dict()) and not hazards.found


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [{}, {"censored": {5: "below"}}], ids=str)
def test_only_fit_calls_eigh_and_on_one_matrix_at_a_time(options):
    x = torch.cat([with_every_part(), walks(120, 12)], 1)[:60]
    with Calls() as fitting:
        layer = Imputer(categorical=[0, 2], n_neighbors=4, backend="torch", **options).fit(x)
    with Calls() as filling:
        layer.sample(x[:4], 2), layer(x[:4].requires_grad_()).sum().backward()
    assert {tensors[0].ndim for name, tensors in fitting.made if "eigh" in name} == {2}
    assert not [name for name, _ in filling.made if any(slow in name for slow in SLOW)]


def test_rows_on_another_device_get_one_copy_of_the_encoding_and_none_of_the_donors():
    """The rows are on META, which stands for any device that the model is not on."""
    x = walks(50, 4)
    (stage,) = fit(Batch(x), (), None, Options(), Backend())[0].stages
    near = stage.near(x.to(META))
    assert near.encoding.observed(x.to(META)).device == META and near.reference is None
    with Calls() as calls:
        assert stage.near(torch.empty(0, device=META)) is near and stage.near(x) is stage
    assert not calls.made


def test_the_operators_are_kept_out_of_cuda_graphs():
    for operator in torch.ops.torchimpute.fill, torch.ops.torchimpute.pull_back:
        assert torch.Tag.cudagraph_unsafe in operator.default.tags


def test_batches_respect_the_solvers_limit(device):
    scales = torch.linspace(1, 2, 70_000, dtype=torch.float64, device=device).view(2, -1, 1, 1)
    matrix = scales.new_tensor([[2, 1], [1, 1]])
    with Calls() as calls:
        found = cholesky.inverse(scales * matrix)
    torch.testing.assert_close(found, matrix.inverse() / scales)
    batches = [tensors[0].shape[:-2].numel() for name, tensors in calls.made if "linalg" in name]
    assert batches and max(batches) < 2**16


@pytest.fixture
def backends():
    both = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    before = [backend.fp32_precision for backend in both]
    yield both
    both[0].fp32_precision, both[1].fp32_precision = before


@pytest.mark.parametrize("method", ["auto", "rlls"])
@pytest.mark.parametrize("setting", ["tf32", "bf16", "autocast"])
def test_the_callers_precision_changes_nothing_and_is_kept(route, backends, method, setting):
    table = (walks(500, 6, 0.05) + 100).to(route["device"])
    options = {"method": method, "n_neighbors": 12, "standardize": False, **route}
    expected = impute(table, **options)
    if setting != "autocast":
        backends[0].fp32_precision, backends[1].fp32_precision = "tf32", setting
    before = [backend.fp32_precision for backend in backends]
    with torch.autocast(route["device"], torch.bfloat16, enabled=setting == "autocast"):
        assert torch.equal(impute(table, **options), expected)
        assert torch.is_autocast_enabled(route["device"]) == (setting == "autocast")
    assert [backend.fp32_precision for backend in backends] == before


def test_every_product_in_a_small_batch_on_a_gpu_is_float64(faked):
    """That leaves TF32 and autocast nothing to act on. `test_shortlist.py` has a large batch."""
    made = faked(walks(1100, 5), {"keep_rows": True}, rows=40)
    products = [tensors for name, tensors in made if "mm." in name or "linalg" in name]
    dtypes = {tensor.dtype for tensors in products for tensor in tensors}
    assert dtypes == {torch.float64}


@needs_cuda
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("method", ["auto", "rlls", "lls", "knn"])
def test_a_small_chunk_never_waits_for_the_host(backend, method):
    x, options = walks(3000, 40, 0.05).cuda(), Options(method=method, backend=backend)
    chosen = _kernels.choose(options, x.device, 1)
    (stage,) = fit(Batch(x), (), None, options, chosen)[0].stages
    runner = Runner(stage, options, chosen)
    fill(stage, runner.encode(Batch(x), 16, 2**28))
    torch.cuda.set_sync_debug_mode("error")
    try:
        fill(stage, runner.encode(Batch(x), 16, 2**28))
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_cuda
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_host_rows_stream_through_a_card(backend):
    x = walks(200_000, 8)
    imputer = Imputer(device="cuda", backend=backend, memory_limit=2**28).fit(x[:5000])
    found = imputer(x)
    assert found.is_cpu and torch.equal(found, imputer(x.cuda()).cpu())
    assert (impute(x[:900].numpy(), device="cuda") == impute(x[:900].cuda()).cpu().numpy()).all()


@needs_cuda
def test_a_card_with_less_memory_than_the_limit():
    x = walks(20_000, 8).cuda()
    imputer = Imputer(memory_limit=2**36).fit(x[:2000])
    expected = imputer(x)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**27
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        torch.testing.assert_close(imputer(x), expected)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
