"""Rubin's rules: one estimate and its interval, from the same analysis of several completions."""

import dataclasses
import math
from numbers import Real
from typing import Any

import numpy as np
import torch

from ._tables.columns import aligned, printable

__all__ = ["Pooled", "pool"]

FLATTEN = "of a covariance matrix pass only the diagonal, and flatten other tables with .stack()"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Pooled:
    """What `pool` found, as one array entry for each term. Print it for a table.

    Attributes:
        terms: Their names if the estimates had any, and otherwise their positions.
        estimate: The mean over the draws.
        std: Its standard error, from the variance within the draws and that between them.
        df: The degrees of freedom of its Student distribution.
        low: The lower end of the 95% interval.
        high: The upper end.
        p: The two-sided p-value for a true value of 0.
        missing_information: The fraction of the information about the term that the gaps took.
    """

    terms: tuple[Any, ...]
    estimate: np.ndarray
    std: np.ndarray
    df: np.ndarray
    low: np.ndarray
    high: np.ndarray
    p: np.ndarray
    missing_information: np.ndarray

    def __repr__(self) -> str:
        styles = {"estimate": ".5g", "std": ".4g", "df": ".1f", "low": ".5g", "high": ".5g"}
        styles |= {"p": ".3g", "missing_information": ".2f"}
        columns = [["term", *map(printable, self.terms)]]
        for name, style in styles.items():
            columns.append([name, *(format(value, style) for value in getattr(self, name))])
        return aligned(list(zip(*columns, strict=True)))


def pool(estimates: Any, variances: Any, df: float | None = None) -> Pooled:
    """Pool m analyses by Rubin's rules: variance = within + (1 + 1/m) · between.

    Args:
        estimates: (draws, terms), or (draws,) for one term. A list of pandas Series, such as the
            `params` of statsmodels' results, gives the terms their names, which are matched.
        variances: The squared standard errors, in the same shape.
        df: The degrees of freedom that one analysis of a complete table has, such as rows less
            coefficients. It brings in Barnard and Rubin's correction for small samples.
    """
    from scipy.special import stdtr, stdtrit  # slow to import

    (q, names), (u, other_names) = _read(estimates, "estimates"), _read(variances, "variances")
    _check(q, u, df)
    if names and other_names:
        clash = f"estimates has terms {names} and variances {other_names}; make them alike"
        u = u[:, _places(names, other_names, clash)]
    q, u, m = q.reshape(len(q), -1), u.reshape(len(u), -1), len(q)
    estimate, between = q.mean(0), (1 + 1 / m) * (q - q[0]).var(0, ddof=1)
    total = u.mean(0) + between
    share = between / np.where(total > 0, total, 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        observed = math.inf if df in (None, math.inf) else (df + 1) / (df + 3) * df * (1 - share)  # type: ignore[operator]
        freedom = 1 / (share**2 / (m - 1) + 1 / np.float64(observed))
        std, positive = np.sqrt(total), np.maximum(freedom, 1e-300)
        reach = np.where(freedom > 0, stdtrit(positive, 0.975) * std, np.inf)
        p = 2 * stdtr(positive, -np.abs(np.where(estimate == 0, 0, estimate / std)))
    lost = share + (1 - share) * 2 / (freedom + 3)
    terms = tuple(names or other_names or range(q.shape[1]))
    return Pooled(terms, estimate, std, freedom, estimate - reach, estimate + reach, p, lost)


def _read(values: Any, name: str) -> tuple[np.ndarray, list[Any]]:
    """The numbers, and the terms' names if they have any."""
    names = list(getattr(values, "columns", ()))
    if not hasattr(values, "__array__") and hasattr(values, "__iter__"):
        values = [_plain(draw) for draw in values]
        if any(getattr(draw, "ndim", 1) > 1 for draw in values):
            raise ValueError(f"{name} has a table for each draw; {FLATTEN}")
        names = next((list(draw.keys()) for draw in values if hasattr(draw, "keys")), [])
        values = [_in_order(draw, names, name) for draw in values]
    try:
        return np.array(_plain(values), np.float64), names
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} is not numbers of shape (draws, terms); give every draw the same terms"
        ) from error


def _in_order(draw: Any, names: list[Any], name: str) -> Any:
    """A draw's numbers in the order of `names`, if it has names of its own."""
    if not hasattr(draw, "keys"):
        return draw
    own, numbers = list(draw.keys()), [number for _, number in draw.items()]
    clash = (
        f"{name} has terms {names} in one draw and {own} in another; fit the same model to each, "
        "and give categories a categorical dtype"
    )
    return [numbers[place] for place in _places(names, own, clash)]


def _places(names: list[Any], own: list[Any], clash: str) -> list[int]:
    """Where each of `names` lies among `own`."""
    if own == names:  # a name may then repeat
        return list(range(len(names)))
    places = {term: place for place, term in enumerate(own)}
    if set(names) != set(places) or not len(names) == len(own) == len(places):
        raise ValueError(clash)
    return [places[term] for term in names]


def _plain(values: Any) -> Any:
    return values.detach().cpu().double().numpy() if isinstance(values, torch.Tensor) else values


def _check(q: np.ndarray, u: np.ndarray, df: Any) -> None:
    if q.shape != u.shape or q.ndim > 2 or 0 in q.shape[1:]:
        raise ValueError(
            f"estimates has shape {q.shape} and variances has shape {u.shape}; pass each as "
            f"(draws, terms): {FLATTEN}"
        )
    if q.ndim == 0 or len(q) < 2:
        raise ValueError(
            "pooling needs at least two draws, whose spread shows what the gaps cost; analyse "
            "each completion from sample(x, 20), and pass (draws, terms)"
        )
    for name, sound, rule in (
        ("estimates", np.isfinite(q), "finite"),
        ("variances", np.isfinite(u) & (u >= 0), "finite and not negative"),
    ):
        if not sound.all():
            raise ValueError(
                f"{name} must be {rule}, and those of draw {np.argwhere(~sound)[0, 0]} are not; "
                "check that draw's analysis"
            )
    if df is not None and (not isinstance(df, Real) or isinstance(df, bool) or not df > 0):  # type: ignore[operator]
        raise ValueError(f"df={df!r} is not valid; use None or one positive number")
