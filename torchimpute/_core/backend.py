"""Kernels: faster versions of plain torch functions, which define what each must compute.

| kernel              | replaces                              |
|---------------------|---------------------------------------|
| "search"            | `search.neighbors.Search`             |
| "solve"             | `linalg.ridge.solve`                  |
| "condition"         | `linalg.gaussian.condition`           |
| "mixture", "expect" | `Components.estimate` and `expect`    |
| "fill"              | `predict.fill`, for the stages it can |
| "slopes"            | `LocalRidge.slopes`                   |
| a local fit's name  | its `predict`, as for "local_ridge"   |
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


class Backend(NamedTuple):
    """With no kernels, the plain torch path."""

    name: str = "torch"
    kernels: Mapping[str, Callable[..., Any]] = {}
    fused: bool = False  # whether a kernel needs no memory for a row beyond its results
    differentiable: Mapping[str, Callable[..., Any]] = {}  # kernels that have a first derivative

    def kernel(self, name: str, plain: Function) -> Function:
        """The kernel of this name if there is one, and otherwise `plain`."""
        return cast(Function, self.kernels.get(name, plain))

    def fuses(self, name: str) -> bool:
        return self.fused and name in self.kernels

    def for_autograd(self, twice: bool) -> "Backend":
        """The same, without the kernels that autograd cannot follow. A search has no gradient."""
        search = {name: own for name, own in self.kernels.items() if name == "search"}
        return Backend(self.name, search if twice else search | {**self.differentiable})
