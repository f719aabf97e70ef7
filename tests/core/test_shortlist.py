"""The CPU search's float32 shortlist saves time and never changes a neighbour."""

import numpy as np
import oracle
import pytest
import torch

from torchimpute._core.search import neighbors


def table(kind, rng):
    x = rng.normal(size=(3001, 6))
    if kind == "clusters":  # far tighter than float32 resolves
        return x * 1e-3 + rng.choice([-30.0, 70.0], (len(x), 1))
    if kind == "wild":
        x[0] = 1e12
    return {"ties": x.round(), "tiny": x * 1e-21, "huge": x * 1e11}.get(kind, x)


@pytest.mark.parametrize("share", [1.0, 0.7, 0.1])
@pytest.mark.parametrize("kind", ["normal", "ties", "clusters", "tiny", "huge", "wild"])
def test_neighbours_are_the_oracles(monkeypatch, kind, share):
    rng = np.random.default_rng(0)
    donors, wanted = table(kind, rng), rng.random((70, 6)) < 0.2
    wanted[:, 0], wanted[:, 1] = True, False
    z, weights = donors[:70] * ~wanted, rng.choice([0.25, 1.0], wanted.shape) * ~wanted
    known = rng.random(donors.shape) < share if share < 1 else None
    redone, by_groups = [], neighbors._by_groups
    monkeypatch.setattr(
        neighbors, "_by_groups", lambda z, *rest: redone.extend(z) or by_groups(z, *rest)
    )
    search = neighbors.Search(
        torch.tensor(donors), None if known is None else torch.tensor(known), 9
    )
    found = search(*map(torch.tensor, (z, weights, wanted)), 2**24)
    for i, row in enumerate(found.tolist()):
        assert row == list(oracle.search(z[i], weights[i], wanted[i], donors, known, 9))
    if kind == "normal" and share > 0.5:
        assert len(redone) < 7
    if kind == "clusters":
        assert len(redone) > 20  # the cluster away from the centre
