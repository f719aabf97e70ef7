"""The three costly stages, which a back end may replace."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .._options import Options
from . import local, neighbors, prefill
from .reference import Reference


class Stages(NamedTuple):
    """The defaults are the plain torch path, which defines what each stage must compute."""

    name: str = "torch"
    condition: Callable[[Tensor, Tensor, Tensor, Tensor, int, bool], tuple[Tensor, Tensor]] = (
        prefill.condition
    )
    search: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, int, int], Tensor] = neighbors.search
    estimate: Callable[[local.Rows, Reference, Options], local.Local] = local.estimate
    slopes: Callable[[local.Rows, Reference, Options], Tensor] = local.summed_slopes
    fused: bool = False  # whether a row needs no working memory beyond the stages' results
