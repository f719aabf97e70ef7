"""Stand-ins for the operators that ONNX, or ONNX Runtime in float64, does not have."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._core.linalg import stacked

aten = torch.ops.aten

LEAF = 16  # the side of a matrix that is not halved
MOST_COMPARED = 256  # a longer sorted list is bisected


def decompositions() -> dict[Any, Callable[..., Any]]:
    """For one trace. Each returns NotImplemented to leave its operator as it is."""
    factors = _Factors()
    return {
        aten.linalg_cholesky_ex.default: factors.cholesky,
        aten.linalg_solve_triangular.default: factors.solve,
        aten.searchsorted.Tensor: _searchsorted,
        aten.copy.default: lambda into, source, *_: source.to(into.dtype).expand_as(into),
        aten.sum.dim_IntList: _sum,
        aten.nan_to_num.default: _nan_to_num,
    }


class _Factors:
    """The core factors a matrix only to solve with the factor, whose inverse is found first."""

    def __init__(self) -> None:
        self.made: list[tuple[Tensor, Tensor]] = []

    def cholesky(self, matrices: Tensor, upper: bool = False, **_: Any) -> Any:
        if upper:
            return NotImplemented
        root = _inverse_root(matrices.reshape(-1, *matrices.shape[-2:])).reshape(matrices.shape)
        lower = matrices @ root.mT
        self.made.append((lower, root))
        return lower, torch.zeros_like(matrices[..., 0, 0], dtype=torch.int32)

    def solve(self, factor: Tensor, right: Tensor, *, upper: bool, **settings: bool) -> Any:
        for lower, root in self.made:
            same = lower.data_ptr() == factor.data_ptr() and lower.numel() == factor.numel()
            if same and settings.get("left", True) and not settings.get("unitriangular"):
                root = root.reshape(factor.shape)
                return (root.mT if upper else root) @ right
        return NotImplemented


def _inverse_root(matrices: Tensor) -> Tensor:
    """L⁻¹ for (count, n, n) matrices. A large one is halved, which turns its work into products."""
    n = matrices.shape[1]
    if n <= LEAF:
        stack = matrices.permute(1, 2, 0).contiguous()
        ones = torch.ones_like(stack[0])
        root = stacked.solve(lambda rows, columns: stack[rows, columns], ones, ones, True).root
        assert root is not None
        return root.permute(2, 0, 1)
    half = n // 2
    first = _inverse_root(matrices[:, :half, :half])
    below = matrices[:, half:, :half].bmm(first.mT)
    last = _inverse_root(matrices[:, half:, half:] - below.bmm(below.mT))
    corner = -last.bmm(below.bmm(first))
    top = torch.nn.functional.pad(first, (0, n - half))
    return torch.cat([top, torch.cat([corner, last], 2)], 1)


def _searchsorted(ascending: Tensor, values: Tensor, **settings: Any) -> Any:
    """How many entries are under each value. NaN is above them all."""
    if any(settings.values()):
        return NotImplemented
    n = ascending.shape[-1]
    if ascending.ndim > 1 or n <= MOST_COMPARED:
        return n - (ascending[..., None, :] >= values[..., None]).long().sum(-1)
    padded = torch.cat([ascending, ascending.new_full((n,), torch.inf)])
    count = torch.zeros_like(values, dtype=torch.long)
    for power in reversed(range(n.bit_length())):
        step = 2**power
        count = count.where(padded[step - 1 :][count] >= values, count + step)
    return count.clamp_max(n)


def _sum(values: Tensor, dims: list[int] | None, keepdim: bool = False, **settings: Any) -> Any:
    """Down the first of three dimensions as a product, which ONNX Runtime does much faster."""
    if dims != [0] or keepdim or settings or values.ndim != 3 or values.dtype != torch.float64:
        return NotImplemented
    ones = torch.ones(1, len(values), dtype=values.dtype)
    return ones.mm(values.flatten(1)).view(values.shape[1:])


def _nan_to_num(values: Tensor, *replacements: float | None) -> Any:
    if any(replacement is not None for replacement in replacements):
        return NotImplemented
    largest = torch.finfo(values.dtype).max  # which the exporter would round to float32's infinity
    return values.masked_fill(values.isnan(), 0).clamp(-largest, largest)


class EveryFeature(int):
    """The `n_gaps` of a graph, whose shapes are fixed: any feature may be a gap."""


class StandIns(TorchFunctionMode):
    """Those that must be in place before `vmap` sees the call."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.embedding_bag and kwargs["mode"] == "sum":
            index, table = args  # `vmap` would run it once for each row
            return (table[index] * kwargs["per_sample_weights"][..., None]).sum(1)
        if function is Tensor.clamp_:  # likewise
            return args[0].copy_(torch.clamp(*args, **kwargs))
        if function is Tensor.split and isinstance(args[1], int) and kwargs == {"dim": 0}:
            return (args[0],)  # blocks of rows, of which the graph would keep only the first
        if function is Tensor.__getitem__ and _takes_every_feature(*args):
            # Then any order will do. With the same one for all rows, a features × features matrix
            # is not copied for each of them.
            return torch.arange(args[0].shape[1])[None]
        return function(*args, **kwargs)


def _takes_every_feature(order: Tensor, index: Any) -> bool:
    """Whether this is where `Gaps.of` cuts a row's features, which it has sorted, at `n_gaps`."""
    cut = index[-1] if isinstance(index, tuple) and index else None
    return order.dtype == torch.long and isinstance(getattr(cut, "stop", None), EveryFeature)
