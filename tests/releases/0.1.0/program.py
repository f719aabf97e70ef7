"""A program written against version 0.1.0, which uses every public name, option and flag.

It prints JSON. What a later fit may improve is printed as a fact that must stay true, and the
published methods' results as numbers.
"""

import contextlib
import io
import json
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import torchimpute
from torchimpute import Evaluation, Explanation, Imputer, evaluate, functional, impute, metrics
from torchimpute.cli import main
from torchimpute.functional import Neighbors, Ridge
from torchimpute.sklearn import LLSImputer

rng = np.random.default_rng(0)
truth = rng.normal(size=(80, 2)) @ rng.normal(size=(2, 4)) + 0.1 * rng.normal(size=(80, 4))
truth[:, 3] = truth[:, 3] > 0
missing = rng.random(truth.shape) < 0.1
x = np.where(missing, np.nan, truth)
frame = pd.DataFrame(x, columns=list("abcd")).assign(id=range(80))
OPTIONS = {
    "method": "rlls",
    "n_neighbors": 12,
    "alpha": [0.01, 1.0],
    "weights": "uniform",
    "standardize": True,
    "bounds": (-3, None),
    "categorical": [3],
    "add_indicator": False,
    "backend": "torch",
    "device": "cpu",
    "max_reference": 1000,
    "memory_limit": 2**24,
    "progress": False,
}


def functions():
    near = functional.nearest_neighbors(x=x[:3], reference=x, n_neighbors=2, memory_limit=2**20)
    fit = functional.ridge_gcv(
        design=truth[:, :2], targets=truth[:, 2], alpha="gcv", memory_limit=2**20
    )
    filled = impute(x=np.nan_to_num(x), reference=x, observed=~missing, **OPTIONS)
    spread = truth.std(0)
    return {
        "version": isinstance(torchimpute.__version__, str),
        "distances": functional.masked_distances(x=x[:2], reference=x[2:4], memory_limit=2**20),
        "kinds": [isinstance(near, Neighbors), isinstance(fit, Ridge)],
        "neighbors": [near.distances, near.indices],
        "ridge": [*fit.coefficients, fit.alpha],
        "filled": filled[missing],
        "rmse": metrics.rmse(truth=truth, filled=filled, missing=missing),
        "pac": metrics.pac(truth=truth, filled=filled, missing=missing),
        "dac": metrics.dac(truth=truth, filled=filled),
        "methods": [impute(x, method=method)[missing] for method in ("rlls", "lls", "knn")],
        "the default beats the mean": (metrics.rmse(truth, impute(x), missing) < spread).all(),
    }


def layer():
    imputer = Imputer(**OPTIONS).fit(x=np.nan_to_num(x), observed=~missing)
    found = imputer.explain(x=x, observed=None)
    values, std, gaps, neighbors, alpha, fallback = found
    draws = imputer.sample(x=x, n=2, observed=None, generator=torch.Generator().manual_seed(1))
    imputer.save(path="imputer.pt")
    machine = {name: OPTIONS[name] for name in ("backend", "device", "memory_limit", "progress")}
    loaded = Imputer.load(path="imputer.pt", add_indicator=True, **machine)
    streamed = Imputer().fit(torch.utils.data.DataLoader(torch.tensor(x), batch_size=16))
    columns = Imputer().fit(frame).columns
    return {
        "fields": [isinstance(found, Explanation), *found._fields],
        "explained": [values[missing], alpha[missing], neighbors[:9], gaps.sum(), fallback.sum()],
        "deviations": [(std[:, :3][missing[:, :3]] > 0).all(), (std[~missing] == 0).all()],
        "draws": [draws.shape, np.isfinite(draws).all()],
        "loaded": loaded.forward(x=torch.tensor(x[:5]), observed=None),
        "streamed": [streamed.columns, streamed(torch.tensor(x)).isfinite().all()],
        "columns": [[c.name, c.role, c.categories, c.reason] for c in columns],
    }


def transformer():
    own = LLSImputer(missing_values=-9, keep_empty_features=False, copy=True, **OPTIONS)
    marked = frame.iloc[:, :4].fillna(-9)
    filled = own.fit(X=marked, y=None).transform(X=marked)
    return {
        "filled": filled.to_numpy()[missing],
        "names": [*own.get_feature_names_out(input_features=None), *own.feature_names_in_],
        "fitted": [own.n_features_in_, isinstance(own.imputer_, Imputer)],
        "parameters": OPTIONS.keys() <= own.get_params().keys(),
    }


def evaluation():
    found = evaluate(x=frame, hide=0.2, seed=1, **OPTIONS)
    found.plot(path="picture.png", columns=["a"])
    keys = ["column", "method", "gaps", "hidden", "rmse", "pac", "dac", "coverage", "wrong"]
    return {
        "found": [isinstance(found, Evaluation), found.rows, found.passed],
        "scores": [[score[key] for key in keys[:3]] for score in found.scores],
        "keys": all(key in score for score in found.scores for key in keys),
        "shown": ["RMSE" in str(found), Path("picture.png").exists()],
    }


def shell(line):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())) as out:
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        out.seek(0)
        assert status == 0, line
        return out.read()


def commands():
    frame.round(2).to_csv("in.csv", index=False)
    text = frame.round(2).to_csv(index=False, sep=";", decimal=",", na_rep="x").splitlines()
    Path("odd.csv").write_text("\n".join(["Größen", text[0], "m;m;m;m;m", *text[1:]]), "latin-1")
    reading = (
        "--encoding latin-1 --sep ; --decimal , --thousands . --quote ' --header --skip 1 "
        "--ignore-lines 3 --na x --no-default-na --columns a,b,c,d,id --exclude id --numeric a"
    )
    options = (
        "--method rlls --n-neighbors 12 --alpha 0.01,1 --weights uniform --standardize "
        "--bounds -3,none --categorical d --no-add-indicator --backend torch --device auto "
        "--max-reference 1000 --memory-limit 16M --no-progress"
    )
    others = "--method knn --no-standardize --add-indicator --progress --no-header --skip 1"
    shell(f"fit odd.csv --output model.pt {reading} {options}")
    shell("fill in.csv -o by-model.csv --model model.pt --only a,b")
    shell(f"fill odd.csv --output by-itself.csv {reading} {options}")
    shell("fill in.csv -o deviations.csv --reference in.csv --std")
    shell(f"fill in.csv -o other.parquet {others} --exclude 4")
    report = json.loads(shell("evaluate in.csv --hide 0.2 --seed 1 --json --plot picture.svg"))
    return {
        "by model": Path("by-model.csv").read_text().splitlines(),
        "by itself": Path("by-itself.csv").read_text("latin-1").splitlines(),
        "deviations": list(pd.read_csv("deviations.csv")),
        "other": pd.read_parquet("other.parquet").to_numpy(float)[:20],
        "report": [report["rows"], report["passed"], len(report["scores"])],
        "printed": [bool(shell(line)) for line in ("--version", "fill --help", "evaluate in.csv")],
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        parts = functions, layer, transformer, evaluation, commands
        results = {part.__name__: part() for part in parts}
    print(json.dumps(results, default=lambda value: value.tolist()))
