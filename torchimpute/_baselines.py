"""The simple imputers that an evaluation compares with."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._core.batch import Keys
from ._core.columnwise import moments, sort_columns
from ._core.encodings.encoding import fit_encoding
from ._core.timeline import Timeline

NEIGHBORS = 5
DISTANCES = 2**22  # held at once


def fill_by_mean(x: Tensor, reference: Tensor, categorical: Sequence[int]) -> Tensor:
    """x with each column's mean, or its most frequent category, at the gaps."""
    usual = moments(reference)[0]
    for column in categorical:
        present = reference[:, column][~reference[:, column].isnan()]
        usual[column] = present.mode().values if len(present) else 0.0
    return x.where(~x.isnan(), usual)


def fill_by_interpolation(
    x: Tensor, keys: Keys, categorical: Sequence[int], causal: bool
) -> Tensor:
    """x with straight lines through each unit's values or, if `causal`, the last one."""
    encoding = fit_encoding(x, categorical, standardize=True)
    line = Timeline.of(keys, 1.0)
    return encoding.fill_in(
        x, line.interpolate(*line.pool(*encoding.encode(x)), causal)[0][line.point]
    )


def fill_by_knn(x: Tensor, wanted: Tensor, reference: Tensor, categorical: Sequence[int]) -> Tensor:
    """x with the `wanted` cells filled as scikit-learn's KNNImputer fills standardized columns.

    A cell gets the mean, or the vote, of the five nearest rows that have its column. A distance
    is the mean squared difference over the features that both rows have.
    """
    encoding = fit_encoding(reference, categorical, standardize=True)
    live = encoding.scale > 0
    (z, observed), (donors, known) = encoding.encode(x), encoding.encode(reference)
    mask, has, lacks = (observed & live).double(), known.double(), ~known.T[encoding.first]
    queries = torch.cat([z.square(), -2 * z, mask], 1)
    keys = torch.cat([has, donors, donors.square()], 1)
    out = x.clone()
    for cells in wanted.nonzero().split(max(1, DISTANCES // max(donors.shape))):
        rows, row = cells[:, 0].unique_consecutive(return_inverse=True)
        shared = mask[rows] @ has.T
        distances = (queries[rows] @ keys.T / shared).where(shared > 0, torch.inf)
        distances = distances[row].masked_fill_(lacks[cells[:, 1]], torch.inf)
        nearest = distances.topk(min(NEIGHBORS, len(donors)), largest=False)
        offered = reference[nearest.indices, cells[:, 1:]].where(
            nearest.values.isfinite(), torch.nan
        )
        offered = sort_columns(offered.T)  # so that a tie goes to the first category
        offered = offered.masked_fill(offered.isinf(), torch.nan)
        likeliest = (offered[:, :, None] == offered[:, None]).sum(2).argmax(1, keepdim=True)
        out[cells.unbind(1)] = offered.nanmean(1).where(
            encoding.numbers[cells[:, 1]], offered.gather(1, likeliest)[:, 0]
        )
    return out.where(~out.isnan(), fill_by_mean(x, reference, categorical))
