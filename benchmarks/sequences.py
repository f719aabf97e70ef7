"""Does the layer help a recurrent network, on series with the gaps that they really have?

Usage: python benchmarks/sequences.py FOLDER [--seeds N]

FOLDER holds .npz files with series X, (series, steps, columns), and an outcome y of 0 or 1. Each
way of filling uses only earlier steps, and the network always gets the mask too. The fills are
scored on a tenth of the test series' values, by their mean absolute error in deviations.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import torch
from problems import markdown
from sklearn.metrics import roc_auc_score
from torch import nn

from torchimpute import Imputer

WAYS = "mean", "last value", "layer without rows"
EPOCHS, BATCH = 12, 64


def last_value(x, mean):
    steps = torch.arange(x.shape[1])[:, None].where(~x.isnan(), 0).cummax(1).values
    return (carried := x.gather(1, steps)).where(~carried.isnan(), mean)


def scores(inputs, y, y_validation, seed):
    """A GRU's scores for the test series, from the epoch that did best on the validation ones."""
    torch.manual_seed(seed)
    (x, validation, test), loss = inputs, nn.functional.binary_cross_entropy_with_logits
    gru, head = nn.GRU(x.shape[2], 32, batch_first=True), nn.Linear(32, 1)
    optimizer = torch.optim.AdamW([*gru.parameters(), *head.parameters()], 3e-3)
    best = np.inf, None

    def net(x):
        return head(gru(x)[0].mean(1))[:, 0]

    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x)).split(BATCH):
            optimizer.zero_grad()
            loss(net(x[rows]), y[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            found = float(loss(net(validation), y_validation)), net(test)
            best = min(best, found, key=lambda pair: pair[0])
    return best[1]


def compare(x, y, seed):
    """For each way: the error of its fills, and the network's area under the ROC curve."""
    rng = np.random.default_rng(seed)
    order, cuts = rng.permutation(len(x)), [int(share * len(x)) for share in (0.6, 0.7)]
    parts, (y, y_validation, y_test) = (
        torch.tensor(own[order], dtype=torch.float32).tensor_split(cuts) for own in (x, y)
    )
    mean = parts[0].nanmean((0, 1))
    deviation = (parts[0] - mean).square().nanmean((0, 1)).sqrt()
    layer = Imputer(time=True, causal=True, keep_rows=False).fit(parts[0]).eval()
    test = parts[2]
    hidden = torch.tensor(rng.random(test.shape) < 0.1) & ~test.isnan()
    for fill in lambda x: x.where(~x.isnan(), mean), lambda x: last_value(x, mean), layer:
        errors = (fill(test.masked_fill(hidden, torch.nan)) - test) / deviation
        inputs = [
            torch.cat([((fill(part) - mean) / deviation).clamp(-5, 5), part.isnan()], 2)
            for part in parts
        ]
        area = roc_auc_score(y_test, scores(inputs, y, y_validation, seed))
        yield float(errors[hidden].abs().mean()), area


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    args, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")
    for path in sorted(args.folder.glob("*.npz")):
        if "y" not in (data := np.load(path)) or data["X"].ndim != 3:
            continue
        found = np.array([[*compare(data["X"], data["y"], seed)] for seed in range(args.seeds)])
        spread = (found - found[:, -1:])[..., 1].std(0, ddof=1) / np.sqrt(args.seeds)
        for way, (error, area), own in zip(WAYS, found.mean(0), spread, strict=True):
            rows.append(
                [path.stem, way, f"{error:.3f}", f"{area:.3f}" + f" ± {own:.3f}" * bool(own)]
            )
    print(markdown(["series", "fill", "error", "AUC, ± the error of its difference"], rows))


if __name__ == "__main__":
    main()
