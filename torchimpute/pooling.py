"""Rubin's rules: one estimate and its interval, from the same analysis of several completions."""

import dataclasses
import math
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import torch

from ._tables.columns import aligned, printable

__all__ = ["Pooled", "WaldTest", "pool"]


class WaldTest(NamedTuple):
    """A test that several terms are all 0.

    Attributes:
        statistic: Its value on the F distribution.
        df: That distribution's two degrees of freedom. The first is the number of terms.
        p: The p-value.
    """

    statistic: float
    df: tuple[int, float]
    p: float


class _Analyses(NamedTuple):
    estimates: np.ndarray  # (draws, terms)
    within: np.ndarray  # the mean covariance matrix, or only its diagonal
    df: float  # of one analysis of a complete table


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
    _analyses: _Analyses

    def test(self, terms: Any) -> WaldTest:
        """Whether these terms, given by name or position, are all 0.

        It is the pooled Wald test D1 of Li, Raghunathan and Rubin (1991), as in mice. Where `df`
        is known, it has the degrees of freedom of Reiter (2007).
        """
        from scipy.special import fdtrc  # slow to import

        places, (q, within, df) = self._find(terms), self._analyses
        if within.ndim == 1 and len(places) > 1:
            raise ValueError(
                "a test of several terms needs their covariances, and pool was given only "
                "variances; pass it the fitted models, or matrices of (draws, terms, terms)"
            )
        within = within[places, None] if within.ndim == 1 else within[np.ix_(places, places)]
        (m, k), scale = q[:, places].shape, np.sqrt(np.maximum(within.diagonal(), 1e-300))
        q, within = q[:, places] / scale, within / scale / scale[:, None]
        if np.linalg.eigvalsh(within)[0] < 1e-12:
            raise ValueError(
                f"the covariance matrix of {[self.terms[i] for i in places]} is singular; leave "
                "out a term that has no variance, or that follows from the others"
            )
        between = np.atleast_2d(np.cov(q - q[0], rowvar=False))
        increase = float((1 + 1 / m) * np.linalg.solve(within, between).trace() / k)
        statistic = float(q.mean(0) @ np.linalg.solve(within, q.mean(0)) / (k * (1 + increase)))
        freedom = _joint_freedom(increase, k, m, df)
        return WaldTest(statistic, (k, freedom), float(fdtrc(k, min(freedom, 1e10), statistic)))

    def _find(self, terms: Any) -> list[int]:
        alone = isinstance(terms, str) or not hasattr(terms, "__iter__")
        alone = alone or (isinstance(terms, tuple) and terms in self.terms)
        places, count = [], len(self.terms)
        for term in [terms] if alone else terms:
            is_flag = isinstance(term, bool | np.bool_)  # which would pass for 0 or 1
            if not is_flag and self.terms.count(term) == 1:
                places.append(self.terms.index(term))
            elif not is_flag and isinstance(term, Integral) and -count <= int(term) < count:
                places.append(int(term) % count)
            else:
                raise ValueError(
                    f"{term!r} does not name one term; use names from {list(self.terms)}, or "
                    "their positions"
                )
        if not places or len(set(places)) < len(places):
            raise ValueError(f"terms={terms!r} is not valid; list one or more terms, each once")
        return places

    def __repr__(self) -> str:
        styles = {"estimate": ".5g", "std": ".4g", "df": ".1f", "low": ".5g", "high": ".5g"}
        styles |= {"p": ".3g", "missing_information": ".2f"}
        columns = [["term", *map(printable, self.terms)]]
        for name, style in styles.items():
            columns.append([name, *(format(value, style) for value in getattr(self, name))])
        return aligned(list(zip(*columns, strict=True)))


def pool(estimates: Any, variances: Any = None, df: float | None = None) -> Pooled:
    """Pool m analyses by Rubin's rules: variance = within + (1 + 1/m) · between.

    Args:
        estimates: The results that statsmodels fitted, one for each draw. Or else numbers of
            (draws, terms), or (draws,) for one term. Pandas Series give the terms their names,
            which are matched.
        variances: With numbers, their covariance matrices, (draws, terms, terms), or only the
            squared standard errors.
        df: The degrees of freedom that one analysis of a complete table has, such as rows less
            coefficients. It brings in Barnard and Rubin's correction for small samples. Fitted
            models know their own; `math.inf` does without.
    """
    from scipy.special import stdtr, stdtrit  # slow to import

    if variances is None:
        estimates, variances, own = _of_models(estimates)
        df = own if df is None else df
    (q, names), (u, other_names) = _read(estimates, "estimates"), _read(variances, "variances")
    _check(q, u, df)
    if names and other_names:
        clash = f"estimates has terms {names} and variances {other_names}; make them alike"
        places = _places(names, other_names, clash)
        u = u[:, places][..., places] if u.ndim == 3 else u[:, places]
    q, m, df = q.reshape(len(q), -1), len(q), math.inf if df is None else float(df)
    within = u.mean(0) if u.ndim == 3 else u.reshape(m, -1).mean(0)
    estimate, between = q.mean(0), (1 + 1 / m) * (q - q[0]).var(0, ddof=1)
    total = (within.diagonal() if u.ndim == 3 else within) + between
    share = between / np.where(total > 0, total, 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        observed = math.inf if df == math.inf else (df + 1) / (df + 3) * df * (1 - share)
        freedom = 1 / (share**2 / (m - 1) + 1 / np.float64(observed))
        std, positive = np.sqrt(total), np.maximum(freedom, 1e-300)
        reach = np.where(freedom > 0, stdtrit(positive, 0.975) * std, np.inf)
        p = 2 * stdtr(positive, -np.abs(np.where(estimate == 0, 0, estimate / std)))
    lost = share + (1 - share) * 2 / (freedom + 3)
    terms = tuple(names or other_names or range(q.shape[1]))
    low, high = estimate - reach, estimate + reach
    return Pooled(terms, estimate, std, freedom, low, high, p, lost, _Analyses(q, within, df))


def _joint_freedom(r: float, k: int, m: int, df: float) -> float:
    """D1's second degrees of freedom, for k terms whose variance the gaps raise by the share r."""
    t, adjusted = k * (m - 1), df if df == math.inf else (df + 1) / (df + 3) * df
    if r < 1e-100:
        return adjusted
    a = r * t / max(t - 2, 1)
    once, twice = adjusted - 2 * (1 + a), adjusted - 4 * (1 + a)
    if df < math.inf and t >= 4 and twice > 0:  # Reiter's equations 1 and 2
        terms = once / (1 + a) ** 2 + 8 * once / ((1 + a) * twice) + 4 / (1 + a)
        terms += 4 / once + 16 * once / twice**2 + 8 / twice
        return 4 + twice * (t - 4) / (t - 4 + a**2 * terms)
    ample = t * (1 + 1 / k) * (1 + 1 / r) ** 2 / 2
    ample = 4 + (t - 4) * (1 + (1 - 2 / t) / r) ** 2 if t > 4 else ample
    # With too few draws or rows for Reiter's formula, it is Barnard and Rubin's.
    return 1 / (1 / ample + (1 + r) / adjusted)


def _of_models(models: Any) -> tuple[list[Any], list[Any], float | None]:
    """The estimates, covariance matrices and degrees of freedom of statsmodels' results."""
    models = list(models) if hasattr(models, "__iter__") else [models]
    if not all(hasattr(each, "params") and hasattr(each, "cov_params") for each in models):
        raise TypeError(
            "pool was given no variances, and no fitted models that have params and cov_params(); "
            "pass a list of statsmodels' results, or call pool(estimates, variances)"
        )
    estimates, covariances = [each.params for each in models], [e.cov_params() for e in models]
    for i, (own, covariance) in enumerate(zip(estimates, covariances, strict=True)):
        if np.ndim(own) == 2:  # a column for each outcome, as from MNLogit
            flat, names = np.ravel(own, "F"), getattr(covariance, "columns", None)
            estimates[i] = flat if names is None else dict(zip(names, flat, strict=True))
    # With clustered errors, the first counts the clusters.
    df = [getattr(e, "df_resid_inference", getattr(e, "df_resid", math.inf)) for e in models]
    return estimates, covariances, min(df, default=None)


def _read(values: Any, name: str) -> tuple[np.ndarray, list[Any]]:
    """The numbers, and the terms' names if they have any."""
    names = list(getattr(values, "columns", ()))
    if not hasattr(values, "__array__") and hasattr(values, "__iter__"):
        values = [_plain(draw) for draw in values]
        if name == "estimates" and any(getattr(draw, "ndim", 1) > 1 for draw in values):
            raise ValueError("estimates has a table for each draw; flatten it with .stack()")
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
    ordered = [numbers[place] for place in _places(names, own, clash)]
    # A covariance matrix has the names on its rows too.
    return (
        [_in_order(each, names, name) for each in ordered] if hasattr(draw, "columns") else ordered
    )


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
    is_matrix = q.ndim == 2 and u.shape == (*q.shape, q.shape[1])
    if not (q.shape == u.shape or is_matrix) or q.ndim > 2 or 0 in q.shape[1:]:
        raise ValueError(
            f"estimates has shape {q.shape} and variances has shape {u.shape}; pass each as "
            "(draws, terms), or covariance matrices as (draws, terms, terms)"
        )
    if q.ndim == 0 or len(q) < 2:
        raise ValueError(
            "pooling needs at least two draws, whose spread shows what the gaps cost; analyse "
            "each completion from sample(x, 20), and pass (draws, terms)"
        )
    diagonal = u.diagonal(0, 1, 2) if is_matrix else u
    for name, sound, rule in (
        ("estimates", np.isfinite(q), "finite"),
        ("variances", np.isfinite(u), "finite"),
        ("variances", ~(diagonal < 0), "not negative"),
        ("covariance matrices", _symmetric(u) if is_matrix else np.True_, "symmetric"),
    ):
        if not sound.all():
            raise ValueError(
                f"{name} must be {rule}, and those of draw {np.argwhere(~sound)[0, 0]} are not; "
                "check that draw's analysis"
            )
    if df is not None and (not isinstance(df, Real) or isinstance(df, bool) or not df > 0):  # type: ignore[operator]
        raise ValueError(f"df={df!r} is not valid; use None or one positive number")


def _symmetric(u: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        scale = np.sqrt(u.diagonal(0, 1, 2))
        return abs(u - u.swapaxes(1, 2)) <= 1e-3 * scale[:, None] * scale[..., None]
