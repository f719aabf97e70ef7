"""Options in combination, on generated tables: each works, or is refused by name.

Set TORCHIMPUTE_COMBINATIONS to a count or a range, such as 10000 or 500:900, for a long run.
"""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from torchimpute import Imputer, impute
from torchimpute.cli import main
from torchimpute.sklearn import LLSImputer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SEEDS = range(*map(int, os.environ.get("TORCHIMPUTE_COMBINATIONS", "60").split(":")))
FRONTS = "array", "tensor", "pandas", "polars", "arrow", "sklearn", "shell"
REFUSALS = {  # by their first words, each with the options that it must have been given
    "censored cannot go with standardize=False": {"censored", "standardize"},
    "with keep_rows=False, what the model holds must rest on 10 rows": {"keep_rows"},
    "the rows are in no order of time": {"time", "max_reference"},
}
MARKER = -99.0
WITH_TICK_BOXES = 305, 621, 1616
WITH_LATE_UNITS = 1777, 1989, 3527  # in a causal call, whose first reading follows another unit's


def column(kind, f, rng):
    noisy = f + rng.normal(size=len(f))
    return {
        "smooth": lambda: noisy * 10.0 ** rng.integers(-3, 4),
        "positive": lambda: np.exp(2 * noisy),
        "answers": lambda: np.clip(np.round(3 + noisy), 1, 5),
        "heap": lambda: np.maximum(noisy - 1, 0),
        "constant": lambda: np.full(len(f), 2.5),
        "category": lambda: np.digitize(noisy, [-1, 0.5]) * 1.0,
        "levels": lambda: rng.integers(24, size=len(f)) * 1.0,
    }[kind]()


def problem(seed):
    """A frame of floats, the options for it by name, and the front to give it to."""
    rng = np.random.default_rng(seed)
    rows, front = int(rng.choice([2, 5, 24, 60, 110])), FRONTS[seed % len(FRONTS)]
    f = rng.normal(size=rows).cumsum() / 3
    pool = "smooth", "positive", "answers", "heap", "constant", "category", "levels"
    kinds = ["smooth", *rng.choice(pool, rng.integers(1, 5))]
    frame = pd.DataFrame({f"{kind}{j}": column(kind, f, rng) for j, kind in enumerate(kinds)})
    if rng.random() < 0.25:
        frame["total"] = frame.iloc[:, :2].sum(axis=1)
    lost = rng.random(frame.shape) < rng.choice([0.05, 0.3, 0.6])
    lost[0] = False
    more = np.random.default_rng([seed, 1])  # apart, so that the cases named above stay the same
    if more.random() < 0.3:  # a question that only some rows were asked
        asked = (more.random(rows) < 0.5) | (np.arange(rows) == 0)
        frame["category_asked"], frame["follow_up"] = 2.0 + asked, f + more.normal(size=rows)
        lost = np.c_[lost, np.zeros(rows, bool), ~asked]
    frame = frame.mask(lost)

    def named(*starts):
        return [name for name in frame if name.startswith(starts)]

    chances = {
        "method": (0.25, str(rng.choice(["rlls", "lls", "knn"]))),
        "categorical": (0.8, named("category", "levels")),
        "ordinal": (0.4, named("answers")),
        "snap": (0.3, True),
        "bounds": (0.25, [None, "observed", (-1.5, 40)][rng.integers(3)]),
        "standardize": (0.1, False),
        "censored": (0.2, {named("positive", "smooth")[-1]: str(rng.choice(["below", "above"]))}),
        "missing_values": (0.3, MARKER),
        "max_reference": (0.1, 20),
        "n_neighbors": (0.3, int(rng.choice([1, 6]))),
        "time": (0.25, "when"),
        "group": (0.25, "who"),
    }
    options = {
        name: value for name, (p, value) in chances.items() if rng.random() < p and value != []
    }
    if more.random() < 0.4:
        options["skips"] = str(more.choice(["leave", "fill"]))
    if more.random() < 0.3 and not options.keys() & {"method", "n_neighbors"}:
        options["keep_rows"] = bool(more.random() < 0.3)
    if "missing_values" in options:
        frame = frame.mask(lost & (rng.random(frame.shape) < 0.5), MARKER)
    if "time" in options:
        frame["when"] = rng.permutation(rows) // rng.integers(1, 3) * 1.0
        options["causal"] = bool(rng.random() < 0.4)
    if "group" in options:
        frame["who"] = rng.integers(1 + rows // 8, size=rows) * 1.0
    return frame, options | {"backend": str(rng.choice(["torch", "numba"]))}, front


def by_position(options, names):
    def place(value):
        if isinstance(value, dict):
            return {place(key): own for key, own in value.items()}
        return list(map(place, value)) if isinstance(value, list) else names.index(value)

    keys = {"categorical", "ordinal", "censored", "time", "group"}
    return {name: place(value) if name in keys else value for name, value in options.items()}


def as_flags(options):
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif isinstance(value, dict):
            yield from (f"--{flag}={key}={own}" for key, own in value.items())
        else:
            yield f"--{flag}=" + ",".join(
                map(str, value if isinstance(value, list | tuple) else [value])
            )


def in_the_shell(frame, options, draws, capture):
    frame.to_parquet("in.parquet")
    flags = [*as_flags(options), *["--draws", "2"] * draws]
    if main(["fill", "in.parquet", "-o", "out.parquet", *flags]):
        raise ValueError(capture.readouterr().err.removeprefix("torchimpute: error: "))
    return list(pd.read_parquet("out.parquet")[frame.columns].to_numpy().reshape(-1, *frame.shape))


def in_python(frame, options, front, rng):
    """Every completion that the front offers."""
    kinds = {
        "polars": lambda f: pytest.importorskip("polars").from_pandas(f),
        "arrow": pa.table,
        "tensor": lambda f: torch.tensor(f.values),
    }
    x = frame.to_numpy() if front == "array" else kinds.get(front, lambda f: f)(frame)
    options = by_position(options, list(frame)) if front in ("array", "tensor") else options
    if front == "sklearn":
        return [LLSImputer(**options).fit_transform(x)]
    if rng.random() < 0.2:
        return [impute(x, **options)]
    layer = Imputer(draw=True, **options).fit(x)
    rows = np.arange(len(frame)) if rng.random() < 0.5 else None
    if front == "tensor":
        (gradient,) = torch.autograd.grad(layer(x.requires_grad_(), rows=rows).sum(), x)
        assert gradient.isfinite().all()
        x = x.detach()
    numbers, codes, _ = layer.eval().encode(x, rows=rows)
    assert numbers.isfinite().all() and (codes < torch.tensor(layer.n_codes)).all()
    found = [pickle.loads(pickle.dumps(layer))(x, rows=rows), *layer.sample(x, 2, rows=rows)]
    if front in ("array", "tensor"):  # the same rows as a padded series
        padded = torch.nn.functional.pad(torch.as_tensor(x), (0, 0, 0, 3), value=7.0)[None]
        filled = layer(padded, lengths=[len(x)])[0]
        assert (filled[len(x) :] == 7).all()
        found.append(filled[: len(x)])
    return found


def as_array(table):
    return np.asarray(table.to_pandas() if isinstance(table, pa.Table) else table, float)


@pytest.mark.parametrize("seed", sorted({*SEEDS, *WITH_TICK_BOXES, *WITH_LATE_UNITS}))
def test_a_combination_works_or_is_refused_by_name(seed, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    frame, options, front = problem(seed)
    try:
        if front == "shell":
            completions = in_the_shell(frame, options, seed % 2, capsys)
        else:
            completions = in_python(frame, options, front, np.random.default_rng(seed))
    except ValueError as error:
        assert any(words in str(error) and own <= options.keys() for words, own in REFUSALS.items())
        return
    observed = (frame.notna() & (frame != MARKER)).to_numpy()
    declared = [*options.get("categorical", ()), *options.get("ordinal", ())]
    # A frame's column of nothing but ones and gaps is a tick box, and keeps its gaps.
    ticks = ((frame == 1) | ~observed).all().to_numpy() & ((~observed).sum(0) >= 3)
    ticks &= ~frame.columns.isin(declared) & (front not in ("array", "tensor"))
    empty = ~observed[:, ~ticks & ~frame.columns.isin(["when", "who"])].any(1, keepdims=True)
    may_stay = empty & ("censored" in options and front not in ("array", "tensor", "sklearn"))
    may_stay = np.broadcast_to(may_stay, observed.shape)
    usual = "fill" if front in ("array", "tensor", "sklearn") else "leave"
    if "follow_up" in frame and options.get("skips", usual) == "leave":
        may_stay = may_stay | (frame.columns == "follow_up")
    in_one_call = front == "shell" or (
        front != "sklearn" and np.random.default_rng(seed).random() < 0.2
    )
    if options.get("causal") and in_one_call:  # before its column's first reading
        when = frame["when"].to_numpy()[:, None]
        may_stay = may_stay | (when < np.where(observed, when, np.inf).min(0))
    for values in map(as_array, completions):
        assert (np.isfinite(values) | may_stay)[:, ~ticks].all()
        assert (np.nan_to_num(values, nan=MARKER) == MARKER)[~observed & ticks].all()
        assert (values == frame.to_numpy())[observed].all()
        for name in declared:
            j = frame.columns.get_loc(name)
            assert np.isin(values[~may_stay[:, j], j], frame[name][observed[:, j]]).all(), name


def test_the_combinations_cover_the_options():
    given = [problem(seed) for seed in range(60)]
    for names in "keep_rows", "time censored", "time group", "skips time", "skips snap":
        assert any(set(names.split()) <= options.keys() for _, options, _ in given), names
    assert {front for frame, _, front in given if "follow_up" in frame} == set(FRONTS)


@pytest.fixture(
    scope="module", params=[{"time": "when"}, {"censored": {"positive": "below"}}], ids=str
)
def everything(request):
    """An imputer with every kind of part, and its table."""
    rng = np.random.default_rng(0)
    f = rng.normal(size=240).cumsum() / 5
    kinds = "smooth", "positive", "answers", "heap", "category", "levels"
    frame = pd.DataFrame({kind: column(kind, f, rng) for kind in kinds})
    frame = frame.assign(total=frame.smooth + frame.heap, label=frame.category * 7)
    frame = frame.mask(rng.random(frame.shape) < 0.15).assign(who=np.arange(240) % 4)
    frame = frame.assign(when=np.arange(240) // 4) if "time" in request.param else frame
    options = {"categorical": ["category", "levels"], "ordinal": ["answers"], "group": "who"}
    return Imputer(snap=True, **options, **request.param).fit(frame), frame


def test_every_part_survives_saving_threads_and_a_small_memory(everything, route, tmp_path):
    imputer, frame = everything[0], everything[1][:80]
    imputer.save(tmp_path / "model.pt")
    loaded = Imputer.load(tmp_path / "model.pt", memory_limit=2**20, **route)

    def results(imputer):
        draws = imputer.sample(frame, 2, generator=torch.Generator().manual_seed(0))
        return np.stack([imputer(frame), *draws]).astype(float)

    expected = results(imputer)
    with ThreadPoolExecutor(2) as threads:
        for found in threads.map(results, [loaded, loaded]):
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


def test_damage_to_any_part_is_noticed(everything, tmp_path):
    state = everything[0].state_dict()
    for part in ".links.seen", ".totals.weights", ".identities.weights", ".ordinals.ranks":
        assert any(key.endswith(part) for key in state), part
    for key in (key for key, tensor in state.items() if tensor.numel()):
        damaged = state[key].flatten().clone(memory_format=torch.contiguous_format)
        damaged.view(torch.uint8)[0] ^= 1
        torch.save(
            state | {key: damaged.view(state[key].shape)}, path := Path(tmp_path, "model.pt")
        )
        with pytest.raises(ValueError, match="damaged"):
            Imputer.load(path)
