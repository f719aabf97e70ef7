"""The portable module from top to bottom: check, blank the markers, fill, restore the shape."""

from typing import Any

import torch
from torch import Tensor, fx

from .._core.backend import Backend
from .._core.batch import Batch
from .._core.runner import Runner
from .._model.fitted import Fitted
from .._tables.arrays import blank_markers
from . import wide
from .graph import Builder
from .lowering import EveryFeature
from .search import BlockSearch
from .support import refuse_the_unknown

KERNELS = Backend("portable", {"search": BlockSearch, "local_ridge": wide.predict})
LARGEST = [torch.finfo(dtype).max for dtype in (torch.float16, torch.bfloat16, torch.float32)]


@torch.inference_mode(False)
@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def portable(fitted: Fitted, keep_rows: bool = False) -> fx.GraphModule:
    """A module that gives the model's fills for a tensor, (..., columns)."""
    refuse_the_unknown(fitted)
    if (reference := fitted.model.reference) and keep_rows is not True:
        raise ValueError(
            f"this imputer holds {len(reference.values):,} rows of its table, and so would the "
            "portable module and every file made from it; fit with Imputer(keep_rows=False), "
            "or call portable(keep_rows=True)"
        )
    model, width = fitted.model.to(torch.device("cpu")), fitted.width
    (stage,) = model.stages
    runner = Runner(stage, fitted.options, KERNELS)
    n_gaps = EveryFeature(len(model.encoding.source))
    for estimator in stage.estimators:
        estimator.warm_up(KERNELS)
    _ = stage.rules.allows_anything  # cached now, since a trace cannot branch on a tensor

    def fill(rows: Tensor) -> Tensor:
        chunk = runner.encode(Batch(rows), n_gaps, 0, stage.needs_details)
        filled, skips = stage.fill(chunk, stage.predict(chunk)), stage.rules.skips
        if skips and fitted.options.skips == "leave":
            return filled.masked_fill(skips.at(rows, filled), torch.nan)
        return filled

    # The neighbours' steps depend on the number of rows, so they are traced for one.
    batched = torch.vmap(lambda row: fill(row[None])[0]) if reference else fill

    graph = Builder()
    x, limits = graph.x, graph.constant(torch.tensor(LARGEST, dtype=torch.float64))
    graph.demand(x.is_floating_point(), "x is not floating point; pass NaN at the gaps of floats")
    graph.demand(x.size(-1) == width, f"pass the {width} fitted columns in x's last dimension")
    # A copy, or an export would keep its example's strides, for which ONNX has no operator.
    rows = x.clone(memory_format=torch.contiguous_format).reshape(-1, width)
    if (table := fitted.read.numeric_markers) is not None:
        rows = blank_markers(rows, graph.constant(table.cpu()))
    exact = rows.type_as(limits)  # float64, unless someone has cast the module's buffers
    graph.demand(
        exact.dtype == torch.float64,
        "the portable imputer has been cast, and needs its float64; cast only the other layers",
    )

    values = graph.map_rows(batched, exact, model.encoding.scale.new_zeros(width))
    # ONNX cannot raise, so a row that the full model would refuse keeps its gaps.
    refused = exact.isinf()
    if fitted.read.coded:
        coded = graph.constant(torch.isin(torch.arange(width), torch.tensor(fitted.read.coded)))
        refused = refused | (coded & (exact > exact.floor()))
    wanted = rows.isnan() & ~refused.any(1, keepdim=True)
    result = torch.where(wanted, _narrow(values, x, limits), rows).reshape_as(x)
    if fitted.options.add_indicator:
        result = torch.cat([result, rows.isnan().to(x).reshape_as(x)], -1)
    return graph.finish(result, "PortableImputer").to(fitted.model.device).eval()


def _narrow(values: Any, x: Any, limits: Any) -> Any:
    """The values in x's dtype, and inside its range: the largest of the `limits` that it holds."""
    narrow, held = values.to(x), limits.to(x)
    largest = held.masked_fill(held.isinf(), 0).amax(0)
    return torch.where(narrow.isinf(), torch.where(narrow > 0, largest, -largest), narrow)
