"""Compare a Triton kernel with torch on the first rows of the work that it was given.

The check has the sizes of the job itself. So it runs the compiled code that the job will run, and
compiles nothing else.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .._core.backend import Backend
from .._core.linalg.ridge import Problem, solve
from .._core.search.neighbors import Search
from .._estimators.mixture.components import Components
from .._estimators.neighbors.local_ridge import LocalRidge
from .._estimators.neighbors.neighborhood import Query

ROWS = 32
DONORS = 2**14
TOLERANCE = 1e-6
# Two correct solvers disagree on a nearly singular system, so the check raises λ to this.
LEAST_PENALTY = 1e-4

# The torch function that each kernel replaces.
PLAIN: dict[str, Callable[..., Any]] = {
    "search": Search,
    "mixture": Components.estimate,
    "solve": solve,
    "local_ridge": LocalRidge.predict,
    "slopes": LocalRidge.slopes,
}


def compare(name: str, kernel: Callable[..., Any], *arguments: Any) -> None:
    """Raise AssertionError if the kernel's answer is not torch's. It waits for the device."""
    found, expected = (_ON_FIRST_ROWS[name](run, *arguments) for run in (kernel, PLAIN[name]))
    tolerance = TOLERANCE * expected.is_floating_point()
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def size_class(argument: Any) -> Hashable:
    """The sizes in the arguments, rounded up as tiles are, without the numbers of rows."""
    match argument:
        case Tensor():
            return size_class(tuple(argument.shape[1:]))
        case tuple():
            return tuple(map(size_class, argument))
        case bool():
            return argument
        case int():
            return (max(argument, 16) - 1).bit_length()
    return None


def _search(
    prepare: Callable[..., Any], donors: Tensor, known: Tensor | None, k: int,
    z: Tensor, weights: Tensor, wanted: Tensor, memory: int,
) -> Tensor:  # fmt: skip
    search = prepare(donors[:DONORS], None if known is None else known[:DONORS], k)
    return search(z[:ROWS], weights[:ROWS], wanted[:ROWS], memory)


def _mixture(
    run: Callable[..., Any], components: Components, z: Tensor, observed: Tensor, *rest: Any
) -> Tensor:
    """At the gaps of rows that have evidence. Only there does an estimate mean anything."""
    z, observed = z[:ROWS], observed[:ROWS]
    asked = ~observed & (z != 0).any(1, keepdim=True)
    return run(components, z, observed, *rest)[0] * asked[:, None]


def _solve(run: Callable[..., Any], problem: Problem) -> Tensor:
    gram, right, total, alphas, effective = (table[:ROWS] for table in problem[:5])
    trace = gram.diagonal(dim1=1, dim2=2).sum(1, keepdim=True)
    alphas = alphas.maximum(LEAST_PENALTY * trace)
    return run(Problem(gram, right, total, alphas, effective, *problem[5:]))[0]


def _local(run: Callable[..., Any], estimator: LocalRidge, rows: Query) -> Tensor:
    """Both sides solve in torch. The solver's kernel has a check of its own."""
    names = "z", "observed", "weights", "neighbors"
    rows = rows._replace(**{name: getattr(rows, name)[:ROWS] for name in names}, backend=Backend())
    result = run(estimator.replace(alphas=estimator.alphas.clamp_min(LEAST_PENALTY)), rows)
    return result if isinstance(result, Tensor) else result.estimates


_ON_FIRST_ROWS: dict[str, Callable[..., Tensor]] = {
    "search": _search,
    "mixture": _mixture,
    "solve": _solve,
    "local_ridge": _local,
    "slopes": _local,
}
