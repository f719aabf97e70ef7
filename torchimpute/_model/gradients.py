"""Filling, or drawing, as one step for autograd in each stage.

The forward pass keeps no graph, so it may use any back end. The backward pass computes each chunk
again, with the neighbours held fixed and without the kernels that autograd cannot follow.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._core.batch import Batch
from .._core.runner import Runner, Window
from .._runtime.chunks import collect
from .predict import fill, finish

BACKWARD_COST = 3  # the memory of a chunk with its graph, in fills


def complete(batch: Batch, runners: Sequence[Runner], result: Tensor | None = None) -> Tensor:
    """The rows filled; or the `result`, such as a draw, with the gradient of the fill."""
    x = batch.x
    if not ((x.requires_grad and torch.is_grad_enabled()) or unpack_dual(x).tangent is not None):
        for runner in runners if result is None else ():
            x = fill(batch._replace(x=x.detach()), runner)
        return finish(batch, runners[-1], x) if result is None else result
    if result is not None and runners[-1].stage.rules.joins_rows:  # which needs the fills
        filled = complete(batch, runners)
        return result + (filled - filled.detach()).nan_to_num()
    for runner in runners:  # `_Fill` refuses the forward mode
        x = _Fill.apply(
            x, batch._replace(x=x.detach()), runner, result if runner is runners[-1] else None
        )
    return finish(batch, runners[-1], x)


class _Fill(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, batch: Batch, runner: Runner, result: Tensor | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.batch, ctx.runner, reference = batch, runner, runner.stage.reference
        if result is not None:
            return result.clone()
        found = None
        if reference is not None:
            count = reference.k + reference.edge + (batch.own is not None)
            found = x.new_empty(len(x), count, dtype=torch.int32)
            ctx.batch = batch._replace(prepared={"neighbors": found})
        return fill(batch._replace(x=x.detach()), runner, found)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (x,) = ctx.saved_tensors
        return _pull_back(gradient, ctx.batch._replace(x=x), ctx.runner), None, None, None


def _pull_back(gradient: Tensor, batch: Batch, runner: Runner) -> Tensor:
    """The gradient at x, given that at the filled table: 0 at the gaps, and inside x's dtype."""
    again = torch.is_grad_enabled()  # the result is to be differentiated in its turn
    runner = runner._replace(backend=runner.backend.for_autograd(twice=again))
    batch = batch._replace(prepared={**batch.prepared, "gradient": gradient})
    incomplete = runner.stage.near(batch.x).rules.to_fill(batch.x).any(1, keepdim=True)
    out, largest = gradient.masked_fill(incomplete, 0), torch.finfo(gradient.dtype).max
    for window in runner.windows(batch, BACKWARD_COST):
        found = _through_window(window, runner, again).to(out.device)
        out = (
            out + found
            if window.rows is None
            else out.index_add(0, window.rows.to(out.device), found)
        )
    return out.clamp(-largest, largest)


def _through_window(window: Window, runner: Runner, again: bool) -> Tensor:
    """The gradient at the window's rows: through each chunk, and then through what was prepared."""
    stage, x = runner.stage, window.batch.x
    with torch.enable_grad():
        x = x if again else x.detach().requires_grad_()
        ready = runner.prepare(window.batch._replace(x=x))
    inputs = {
        name: t for name, t in ready.tensors().items() if t.requires_grad and name != "gradient"
    }

    @torch.enable_grad()
    def work(batch: Batch, n_gaps: int, memory: int) -> Sequence[Tensor]:
        tensors = batch.tensors()
        if not again:
            tensors |= {name: tensors[name].detach().requires_grad_() for name in inputs}
        chunk = runner.encode(batch.of_tensors(tensors), n_gaps, memory, stage.needs_details)
        return torch.autograd.grad(
            stage.fill(chunk, stage.predict(chunk)), [tensors[name] for name in inputs],
            tensors["gradient"], create_graph=again, materialize_grads=True,
        )  # fmt: skip

    def row_bytes(n_gaps: int) -> int:
        return BACKWARD_COST * runner.row_bytes(n_gaps)

    own, *others = found = [torch.zeros_like(tensor) for tensor in inputs.values()]
    collect(found, runner.chunks(work, window._replace(batch=ready), row_bytes))
    if not others:
        return own
    return own + torch.autograd.grad([*inputs.values()][1:], x, others, create_graph=again)[0]
