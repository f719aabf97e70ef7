"""Mixtures for the tests of their torch path and of their kernels."""

import numpy as np
import torch

from torchimpute._estimators.mixture.components import Components


def random_mixture(count, width):
    """Its components, and rows from complete to empty, of which one lies very far out."""
    rng = np.random.default_rng([count, width])
    factors = rng.normal(size=(count, width, width + 2))
    covariances = torch.tensor(factors @ factors.mT / width + 0.01 * np.eye(width))
    centre, means = (torch.tensor(rng.normal(size=size)) for size in (width, (count, width)))
    counts = torch.tensor(rng.uniform(10, 99, count))
    variances = covariances.diagonal(0, 1, 2)
    components = Components.of(centre, means, covariances.inverse(), variances, counts)
    observed = torch.tensor(rng.random((19, width)) < np.linspace(1, 0, 19)[:, None])
    z = torch.tensor(rng.normal(size=observed.shape))
    z[5] *= 100
    return components, z * observed, observed
