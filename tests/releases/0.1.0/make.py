"""How this folder's files were made, with version 0.1.0 (commit 8e50f28).

Every later version must open them and give the recorded results, so never run this again.
"""

import json
import os
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

import torchimpute
from torchimpute import Imputer
from torchimpute.cli import main
from torchimpute.sklearn import LLSImputer

os.chdir(Path(__file__).parent)
warnings.simplefilter("ignore")
rng = np.random.default_rng(0)


def table(rows, columns, share):
    """Curved columns in different units. Column 1 holds three categories."""
    mixing = np.random.default_rng(columns).normal(size=(2, columns))
    x = np.tanh(rng.normal(size=(rows, 2)) @ mixing) + 0.1 * rng.normal(size=(rows, columns))
    x[:, 1] = np.digitize(x[:, 1], [-0.3, 0.3])
    x[:, 2] = 50 + 20 * x[:, 2]
    return np.where(rng.random(x.shape) < share, np.nan, x)


def frame(x):
    found = pd.DataFrame(x.round(3), columns=["a", "size", "b", "c", "d"])
    found["size"] = found["size"].map({0: "small", 1: "middle", 2: "large"})
    return found.assign(id=range(len(x)))


gappy, rows, wide, odd = table(90, 5, 0.12), table(12, 5, 0.3), table(9, 14, 0.1), table(40, 5, 0.1)
rows[0], rows[1, 1], rows[2, 0] = np.nan, 7, 1e9  # empty; an unseen category; a wild value
odd[:, 3], odd[:, 4], odd[0, 0] = np.nan, 2.5, -1e8  # an empty, a constant and a wild column
both = {"categorical": [1], "bounds": ([-0.8, 0, 40, -2, -2], 65)}
CASES = {
    "auto": (gappy, {}),
    "auto-options": (gappy, both | {"n_neighbors": 9, "alpha": (0.1, 3), "add_indicator": True}),
    "auto-complete": (table(30, 5, 0), {"standardize": False, "max_reference": 25}),
    "auto-odd": (odd, {"bounds": None}),
    "auto-wide": (wide, {}),
    "rlls": (gappy, both | {"method": "rlls"}),
    "rlls-fixed": (gappy, {"method": "rlls", "alpha": 0.5, "standardize": False}),
    "rlls-prefilled": (table(25, 5, 0.4), {"method": "rlls"}),
    "lls": (gappy, both | {"method": "lls"}),
    "knn": (gappy, both | {"method": "knn"}),
    "knn-uniform": (gappy, {"method": "knn", "weights": "uniform", "bounds": "observed"}),
}
results = {}
for name, (x, options) in CASES.items():
    imputer, asked = Imputer(**options).fit(x), wide if x is wide else rows
    imputer.save(f"{name}.pt")
    found = imputer.explain(asked)._asdict() | {"x": asked, "forward": imputer(asked)}
    results |= {f"{name}/{part}": value for part, value in found.items()}

torch.manual_seed(0)
layer = Imputer(add_indicator=True, n_neighbors=16, **both).fit(gappy)
network = nn.Sequential(layer, nn.Linear(10, 2).double())
x = torch.tensor(rows[3:], requires_grad=True)
y = network(x)
results |= {"network/x": rows[3:], "network/y": y.detach().numpy()}
results["network/gradient"] = torch.autograd.grad(y.square().sum(), x)[0].numpy()
torch.save(network.state_dict(), "state_dict.pt")
torch.save(network, "network.pickle")
shapes = [{0: torch.export.Dim("rows")}]
program = torch.export.export(network, (x.detach(),), dynamic_shapes=shapes)
for node in program.graph.nodes:
    node.meta.pop("stack_trace", None)
torch.export.save(program, "network.pt2")

on_frame = Imputer(n_neighbors=16).fit(frame(gappy))
transformer = LLSImputer(missing_values=-1, keep_empty_features=False, add_indicator=True)
evaluation = torchimpute.evaluate(frame(gappy))
stored = {
    "imputer": on_frame,
    "unfitted": Imputer(method="knn", n_neighbors=3),
    "transformer": transformer.fit(np.nan_to_num(odd, nan=-1)),
    "unfitted transformer": LLSImputer(method="rlls", n_neighbors=7),
    "columns": on_frame.columns,
    "explanation": Imputer.load("knn.pt").explain(rows),
    "evaluation": evaluation,
}
Path("objects.pickle").write_bytes(pickle.dumps(stored))
frame(rows[3:]).to_csv("rows.csv", index=False)
on_frame(pd.read_csv("rows.csv")).to_csv("rows-by-imputer.csv", index=False)
results["transformer/x"] = np.nan_to_num(rows, nan=-1)
results["transformer/y"] = transformer.transform(results["transformer/x"])
Path("scores.json").write_text(json.dumps(evaluation.scores) + "\n")
np.savez_compressed("results.npz", **results)

frame(gappy).to_csv("train.csv", index=False)
main(["fit", "train.csv", "-o", "command-line.pt", "--bounds", "none,65"])
main(["fill", "rows.csv", "-o", "rows-by-command.csv", "--model", "command-line.pt", "--std"])
os.remove("train.csv")
printed = subprocess.run([sys.executable, "program.py"], check=True, stdout=subprocess.PIPE).stdout
Path("program.json").write_bytes(printed)
