"""Convex weights against SciPy's non-negative least squares."""

import numpy as np
import pytest
import torch
from scipy.optimize import nnls

from torchimpute._core.linalg.simplex import least_on_simplex


@pytest.mark.parametrize("n", [1, 2, 4, 9, 20])
def test_the_weights_have_the_least_variance(device, n):
    rng = np.random.default_rng(n)
    errors = rng.normal(size=(50, 40, 1)) + rng.normal(size=(50, 40, n)) * rng.random((50, 1, n))
    errors *= rng.uniform(0.5, 2, (50, 1, n))
    covariance = errors.transpose(0, 2, 1) @ errors
    found = least_on_simplex(torch.tensor(covariance, device=device)).cpu().numpy()
    for weights, matrix in zip(found, covariance, strict=True):
        root = np.linalg.cholesky(matrix + 1e-6 * np.diag(matrix.diagonal()))
        expected, _ = nnls(root.T, np.linalg.solve(root, np.ones(n)))
        np.testing.assert_allclose(weights, expected / expected.sum(), atol=1e-7)


def test_copies_share_their_weight():
    assert least_on_simplex(torch.ones(1, 4, 4).double()).tolist() == [pytest.approx([0.25] * 4)]
