"""How this folder's files were made, with version 0.3.0, whose saved format is 3.

Every later version must open them and give the recorded results, so never run this again.
"""

import json
import os
import pickle
import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

import torchimpute
from torchimpute import Imputer
from torchimpute._core.parts import PARTS
from torchimpute.cli import main
from torchimpute.sklearn import LLSImputer

os.chdir(Path(__file__).parent)
warnings.simplefilter("ignore")
rng = np.random.default_rng(0)


def holed(x, share=0.15, spare=0):
    """With gaps in all but the last `spare` columns."""
    lost = (rng.random(x.shape) < share) & (np.arange(x.shape[1]) < x.shape[1] - spare)
    return np.where(lost, np.nan, x)


def related(rows, columns, noise=0.3):
    hidden = rng.normal(size=(rows, 2)) @ rng.normal(size=(2, columns))
    return hidden + noise * rng.normal(size=(rows, columns))


def survey(rows=240):
    """A category and its code, 20 levels, an order, a heap, decades, and a total of two."""
    f = rng.normal(size=(rows, 1)) + 0.3 * rng.normal(size=(rows, 6))
    kind, level = np.digitize(f[:, 0], [-0.5, 0.5]), np.clip(10 + 5 * f[:, 1], 0, 19).round()
    answer, heap = np.clip(3 + f[:, 2], 1, 5).round(), np.maximum(f[:, 3], 0)
    return np.c_[kind, 7 * kind, level, answer, heap, np.exp(3 * f[:, 4]), f[:, 5], heap + f[:, 5]]


def log(units, steps):
    """Two readings with a cycle and a shared path, a unit's constant, the time and the unit."""
    when, who = np.tile(np.arange(steps), units), np.repeat(np.arange(units), steps)
    shared = rng.normal(size=steps).cumsum()[when] / 2
    level = 2 * np.sin(when * np.pi / 4) + shared + who % 3 + 0.2 * rng.normal(size=len(when))
    return np.c_[level, np.exp(level / 2 + 0.1 * rng.normal(size=len(when))), who % 2, when, who]


def lost_below(x):
    return np.where(x < np.quantile(x, 0.2, 0), np.nan, np.exp(x))


def curved(rows):
    """Rows near a curve, for a mixture of many components."""
    t = rng.uniform(-3, 3, (rows, 1))
    return np.sin(t * [1, 2, 3, 0.5]) + 0.05 * rng.normal(size=(rows, 4))


def experiment(rows=400):
    """Three factors that are fixed within each of twelve runs, and a response."""
    factors = rng.normal(size=(12, 3))[rng.integers(0, 12, rows)]
    return np.c_[factors, factors[:, 0] + rng.normal(size=rows)]


def ruled(rows=300):
    """A product, a high over a low, and a question that only some rows are asked."""
    a, b, low = np.exp(0.3 * rng.normal(size=(3, rows)))
    asked = rng.random(rows) < 0.5
    x = holed(np.c_[a, b, a * b, low, low + 0.1 * rng.random(rows)])
    return np.c_[x, np.where(asked, a + rng.normal(size=rows), np.nan), asked]


def stations(units=3, steps=200):
    """Shared weather, a wind direction, sunshine, a meter, the hour and the unit."""
    when, who = np.repeat(np.arange(steps), units), np.tile(np.arange(units), steps)
    weather = rng.normal(size=steps).cumsum()[when] + 0.1 * rng.normal(size=len(when))
    wind = (15 * rng.normal(size=steps).cumsum()[when] + 5 * rng.normal(size=len(when))) % 360
    sun = np.maximum(np.sin(when * np.pi / 12), 0).round(9) * rng.uniform(0.5, 1, len(when))
    meter = rng.exponential(size=(steps, units)).cumsum(0).ravel()
    return np.c_[holed(np.c_[weather, wind, sun, meter]), when, who]


def proteins(rows=200):
    """Three samples of each of two conditions."""
    change = 3 * rng.normal(size=(rows, 1)) * (rng.random((rows, 1)) < 0.3) * [0, 0, 0, 1, 1, 1]
    return lost_below(2 * rng.normal(size=(rows, 1)) + change + 0.3 * rng.normal(size=(rows, 6)))


def season(steps=200):
    """Air, a store that its warmth empties and that is not read for a season, and the day."""
    day = np.arange(steps)
    air = -10 * np.cos(day * 2 * np.pi / steps) + 2 * rng.normal(size=steps)
    level = 100 - air.cumsum()
    store = level - np.minimum.accumulate(np.minimum(level, 0))
    return np.c_[air, np.where((day > 70) & (day < 170), np.nan, store), day]


answers, series = holed(survey()), holed(log(2, 160), spare=2)
kinds = {"categorical": [0, 2], "ordinal": [3]}
CASES = {
    "survey": (answers, kinds),
    "snap": (np.nan_to_num(answers, nan=-99), kinds | {"snap": True, "missing_values": -99}),
    "wide": (holed(related(24, 40)), {}),
    "series": (series, {"time": 3, "group": 4, "max_gap": 2}),
    "causal": (series, {"time": 3, "group": 4, "causal": True}),
    "panel": (holed(log(24, 8), spare=2), {"time": 3, "group": 4}),
    "censored": (lost_below(related(80, 4)), {"censored": "below"}),
    "censored-wide": (
        np.c_[lost_below(related(8, 260)), np.arange(8) % 2],
        {"censored": "below", "group": 260},
    ),
    "without-rows": (holed(curved(600)), {"keep_rows": False}),
    "matches": (holed(experiment()), {}),
    "rules": (ruled(), {"categorical": [6]}),
    "stations": (stations(), {"time": 4, "group": 5}),
    "season": (season(), {"time": 2}),
    "proteins": (proteins(), {"censored": "below"}),
    **{method: (holed(related(60, 4)), {"method": method}) for method in ("rlls", "lls", "knn")},
}
results, saved = {}, set()
for name, (x, options) in CASES.items():
    imputer, asked = Imputer(**options).fit(x), x if name == "season" else x[:40]
    imputer.save(f"{name}.pt")
    found = imputer.explain(asked)._asdict() | {"x": asked, "forward": imputer(asked)}
    results |= {f"{name}/{part}": value for part, value in found.items()}
    header = imputer.state_dict()["header"].numpy().tobytes().decode()
    saved |= set(re.findall(r'"part": "(.*?)"', header))
print("Parts that these fixtures do not hold:", sorted(PARTS.keys() - saved))


class Network(nn.Module):
    def __init__(self, imputer):
        super().__init__()
        self.imputer, self.head = imputer, nn.Linear(4, 2).double()

    def forward(self, x, rows):
        return self.head(self.imputer(x, rows=rows))


torch.manual_seed(0)
table = torch.tensor(holed(related(80, 4)))
network = Network(Imputer(draw=True, keep_rows=True).fit(table)).eval()
x, rows = torch.tensor(holed(table[:9].numpy(), 0.3), requires_grad=True), torch.arange(9)
y = network(x, rows)
results |= {"network/x": x.detach().numpy(), "network/y": y.detach().numpy()}
results["network/gradient"] = torch.autograd.grad(y.square().sum(), x)[0].numpy()
torch.save(network.state_dict(), "state_dict.pt")
torch.save(dict(network.named_children()), "network.pickle")
free = {0: torch.export.Dim("rows")}
for name, training in ("network", False), ("drawing", True):
    program = torch.export.export(
        network.train(training), (x.detach(), rows), dynamic_shapes=[free, free]
    )
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, f"{name}.pt2")

readings = holed(log(2, 48), spare=2).round(3)
frame = pd.DataFrame(readings[:, :2], columns=["level", "flow"]).assign(
    state=np.where(readings[:, 0] > 1, "high", "low"),
    date=(pd.Timestamp("2024-03-01") + pd.to_timedelta(readings[:, 3], "h")).astype(str),
    station=np.where(readings[:, 4], "south", "north"),
)
frame.loc[::7, "state"] = None
frame.to_csv("rows.csv", index=False)
keys = {"time": "date", "group": "station"}
on_frame = Imputer(ordinal={"state": ["low", "high"]}, **keys).fit(frame)
on_frame(frame).to_csv("rows-by-imputer.csv", index=False)
stored = {
    "imputer": on_frame,
    "unfitted": Imputer(draw=True, censored={"lead": ("below", 0.3)}),
    "transformer": LLSImputer(snap=True, **kinds).fit(answers),
    "encoded": on_frame.encode(frame),
    "pooled": torchimpute.pool([[1.0], [2.0], [3.0]], [[[0.5]], [[0.5]], [[0.5]]], df=20),
    "evaluation": torchimpute.evaluate(frame, gaps="runs", **keys),
}
Path("objects.pickle").write_bytes(pickle.dumps(stored))
results["transformer/y"] = stored["transformer"].transform(answers[:40])
results["encoded/numbers"] = stored["encoded"].numbers.numpy()
Path("overall.json").write_text(json.dumps(stored["evaluation"].overall) + "\n")
small = Imputer(keep_rows=False).fit(table).eval()
torch.save(small.portable(), "portable.pickle")
results["portable/y"] = small(x.detach()).numpy()
np.savez_compressed("results.npz", **results)

main(["fit", "rows.csv", "-o", "command-line.pt", "--time", "date", "--group", "station"])
main(["fill", "rows.csv", "-o", "rows-by-command.csv", "--model", "command-line.pt"])
