"""Does the layer help a network? The same small one, trained four ways with 30% of cells missing.

Usage: python benchmarks/training.py [--data FOLDER] [--seeds N]

The network predicts a table's last column from the others, which have gaps in training and in use.
FOLDER holds complete tables, as for accuracy.py. The score is the test RMSE in standard deviations.
"""

import argparse
import warnings

import numpy as np
import torch
from problems import add_table_arguments, markdown, tables
from torch import nn

from torchimpute import Imputer

WAYS = "mean and mask", "fill once", "without rows", "layer with draws"
EPOCHS, BATCH = 30, 64


def train(epoch_of, validation, test, y, y_validation, seed):
    """Predictions for `test`, from the epoch that did best on the validation rows."""
    torch.manual_seed(seed)
    width = test.shape[1]
    net = nn.Sequential(
        nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    )
    optimizer, best = torch.optim.AdamW(net.parameters(), 3e-3, fused=True), (np.inf, None)
    for _ in range(EPOCHS):
        x = epoch_of()
        for rows in torch.randperm(len(x)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.mse_loss(net(x[rows]), y[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            loss = float(nn.functional.mse_loss(net(validation), y_validation))
            best = min(best, (loss, net(test)), key=lambda pair: pair[0])
    return best[1]


def compare(table, seed):
    """The test RMSE of each way. Every way gets the mask beside the values."""
    rng = np.random.default_rng(seed)
    table = torch.tensor(rng.permutation(table), dtype=torch.float32)
    x = table[:, :-1].masked_fill(torch.tensor(rng.random(table[:, :-1].shape) < 0.3), torch.nan)
    cuts = [int(share * len(x)) for share in (0.6, 0.7)]
    parts, (y, y_validation, y_test) = x.tensor_split(cuts), table[:, -1:].tensor_split(cuts)
    layer = Imputer(draw=True, add_indicator=True).fit(parts[0]).eval()
    means = parts[0].nanmean(0)
    masked = [torch.cat([part.where(~part.isnan(), means), part.isnan()], 1) for part in parts]
    filled = [layer(part) for part in parts]
    light = Imputer(keep_rows=False, add_indicator=True).fit(parts[0]).eval()
    lightly = [light(part) for part in parts]
    ways = [
        (lambda: masked[0], *masked[1:]),
        (lambda: filled[0], *filled[1:]),
        (lambda: lightly[0], *lightly[1:]),
        (lambda: layer.train()(parts[0]), *filled[1:]),
    ]
    found = (train(*way, y, y_validation, seed) for way in ways)
    return [float((guess - y_test).square().mean().sqrt()) for guess in found]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_table_arguments(parser, rows=2000)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", nargs="+", help="the names of the tables to use")
    args, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")
    for name, table in tables(args.data, args.rows).items():
        if name in (args.only or [name]):
            errors = np.array([compare(table, seed) for seed in range(args.seeds)])
            standard_errors = (errors - errors[:, 1:2]).std(0, ddof=1) / np.sqrt(args.seeds)
            cells = zip(errors.mean(0), standard_errors, strict=True)
            rows.append([name, *(f"{e:.3f}" + f" ± {d:.3f}" * bool(d) for e, d in cells)])
    print(markdown(["RMSE, ± the error of its difference from filling once", *WAYS], rows))


if __name__ == "__main__":
    main()
