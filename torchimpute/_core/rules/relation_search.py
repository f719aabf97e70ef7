"""Find what always holds among the numbers of a row. It runs on the host, in NumPy."""

import numpy as np
import torch
from torch import Tensor

from ..constants import FEWEST_CELLS
from ..encodings.encoding import Encoding
from .identities import Identities
from .identity_search import Identity, centred, find_identities
from .orders import Orders, find_orders
from .relations import Relations

MOST_ROWS, MOST_COLUMNS = 2048, 512  # that are searched. What is found is checked on all the rows
BLUNT = 5  # times the error of a fill, past which an identity would do harm
PILE = 0.02  # of a column's cells: so many on one of its ends mark a natural limit


@np.errstate(all="ignore")
def find_relations(
    x: Tensor, encoding: Encoding, bounds: Tensor, copies: float = 1.0,
    covariance: Tensor | None = None, errors: Tensor | None = None,
) -> Relations | None:  # fmt: skip
    """`bounds` are the user's, and the `covariance` is that of the features.

    Each row of x comes in so many `copies`, which are no further evidence. A rule is left
    out if the estimators' `errors`, in each column's deviations, are too small for it to help.
    """
    first, level = encoding.first.cpu().numpy(), encoding.level.cpu().numpy()
    scale, numbers = encoding.scale.cpu().numpy()[first], encoding.numbers.cpu().numpy()
    # A category counts as its code if it has an order or two levels. An angle has no sum.
    summable = (np.diff(first, append=len(level)) <= 2) & (level[first] != -np.inf)
    columns = np.flatnonzero(summable & (scale > 0))
    if len(x) <= FEWEST_CELLS or len(columns) < 2:
        return None
    columns = columns[: min(MOST_COLUMNS, len(x) // 2)]
    cells = x.cpu().to(torch.promote_types(x.dtype, torch.float32)).numpy()
    cells = cells if len(columns) == x.shape[1] else cells[:, columns]
    numbers = numbers[columns]
    rows = np.random.default_rng(0).permutation(len(x))[:MOST_ROWS]
    sample = cells[rows].astype(float)
    if covariance is not None:
        rough = covariance.cpu().numpy()[first[columns]][:, first[columns]]
    else:
        z = encoding.encode(x[rows])[0][:, first[columns]].cpu().numpy()
        z = z / (np.abs(z).max(0) + 1e-300)
        rough = np.nan_to_num(np.corrcoef(z.T)) + 0.01 * np.eye(len(columns))
    sums, products = find_identities(cells, sample, rough, copies)
    size = centred(sample)[1]
    slips = size if errors is None else np.fmin(size * errors.cpu().numpy()[columns], size)
    typical = np.nanmean(np.abs(sample), 0)
    sums = [own for own in sums if _is_sharp(own, np.ones_like(slips), slips)]
    products = [own for own in products if _is_sharp(own, typical, slips)]
    pairs = find_orders(cells, np.where(numbers, sample, np.nan), copies, slips)
    if not (sums or products or len(pairs)):
        return None
    terms = np.unique(np.concatenate([pairs.ravel(), *(own.columns for own in sums + products)]))
    cells, numbers = cells[:, terms].astype(float), numbers[terms]
    whole = ((cells == cells.round()) | np.isnan(cells)).all(0)
    own = torch.from_numpy(columns[terms])
    limits = _limits(cells, encoding.bounds.cpu()[:, own]).clamp(*bounds.cpu()[:, own])
    return Relations(
        own, torch.from_numpy(numbers), torch.from_numpy(whole), limits,
        _identities(sums, products, terms, size[terms]) if sums or products else None,
        Orders.of(np.searchsorted(terms, pairs), len(terms)) if len(pairs) else None,
        not numbers.all(),
    ).to(x.device)  # fmt: skip


def _is_sharp(identity: Identity, units: np.ndarray, errors: np.ndarray) -> bool:
    """Whether solving it for any one term is about as good as the estimators' `errors`.

    Among smooth columns, as in a spectrum, a term with a tiny weight can seem to be needed. Solving
    for that term would magnify the others' rounding. On logs, the `units` are the columns' sizes.
    """
    units, errors = units[identity.columns], errors[identity.columns]
    noise = (identity.rounding / units).sum() * units / np.abs(identity.weights)
    return identity.exact or bool((noise <= BLUNT * errors).all())


def _limits(cells: np.ndarray, bounds: Tensor) -> Tensor:
    """As far again as each column's range, but not across 0 or past an end with a pile on it."""
    ends = np.stack([np.fmin.reduce(cells), np.fmax.reduce(cells)])
    limits = ends + np.array([[-1], [1]]) * (ends[1] - ends[0])
    limits = np.where((ends * [[1], [-1]] >= 0) & (limits * [[1], [-1]] < 0), 0.0, limits)
    piled = (cells == ends[:, None]).sum(1) > 2 + PILE * len(cells)
    low, high = torch.from_numpy(np.where(piled, ends, limits))
    return torch.stack([low.minimum(bounds[0]), high.maximum(bounds[1])])


def _identities(
    sums: list[Identity], products: list[Identity], terms: np.ndarray, deviations: np.ndarray
) -> Identities:
    found = sums + products
    weights, rounding = np.zeros((2, len(found), len(terms)))
    for i, own in enumerate(found):
        places = np.searchsorted(terms, own.columns)
        weights[i, places], rounding[i, places] = own.weights, own.rounding
    _, _, constants, _, exact, vanishes = zip(*found, strict=True)
    fields = weights, constants, rounding, exact, vanishes, deviations
    mixed = (weights[: len(sums)].any(0) & weights[len(sums) :].any(0)).any()
    tensors = [torch.from_numpy(np.array(own)) for own in fields]
    return Identities(*tensors, len(sums), 8 if mixed else 4)  # type: ignore[arg-type, call-arg]
