"""Filling as one differentiable operation, for autograd, `torch.compile` and `torch.export`.

The forward pass keeps no graph, so it may use any back end. The backward pass computes each chunk
again in plain torch, with the neighbours held fixed, and differentiates that.
"""

import dataclasses
import functools
import json
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from . import _kernels
from ._core import fill as core
from ._core.fill import Filler
from ._core.reference import Reference
from ._core.stages import Stages
from ._inputs import refuse_infinity
from ._options import Options

BACKWARD_COST = 3  # the memory of a chunk with its graph, in fills


def prepare(x: Tensor, reference: Reference, options: Options) -> Filler:
    """Check x, and choose the device and the back end that will fill it."""
    refuse_infinity(x)
    if x.is_cuda and options.device is None and x.device != reference.donors.device:
        reference = reference.to(x.device)
    cells = max(x.numel(), reference.donors.numel())
    return Filler(reference, options, _kernels.choose(options, reference.donors.device, cells))


def fill(x: Tensor, reference: Reference, options: Options, text: str) -> Tensor:
    """x with its gaps filled. `text` is `to_text(options)`, which a tracer cannot work out."""
    if torch.compiler.is_compiling():
        return _fill(x, list(reference.tensors().values()), text)
    filler = prepare(x, reference, options)
    if x.requires_grad or unpack_dual(x).tangent is not None:  # _Fill refuses the forward mode
        return _Fill.apply(x, filler)
    return core.fill(x, filler)


def pull_back(gradient: Tensor, x: Tensor, filler: Filler) -> Tensor:
    """The gradient at x, given that at the filled table: 0 at the gaps, and inside x's dtype."""
    plain = filler._replace(stages=Stages(filler.stages.name, search=filler.stages.search))
    again = torch.is_grad_enabled()  # the result is to be differentiated in its turn

    @torch.enable_grad()
    def work(x: Tensor, gradient: Tensor, n_gaps: int, memory: int) -> tuple[Tensor]:
        x = x if again else x.detach().requires_grad_()
        (values,) = plain.fill(x, n_gaps, memory)
        (found,) = torch.autograd.grad(values, x, gradient, create_graph=again)
        largest = torch.finfo(x.dtype).max
        return (found.clamp(-largest, largest),)

    out = gradient.clone(memory_format=torch.contiguous_format)
    for rows, (part,) in plain.over(work, x, gradient, cost=BACKWARD_COST):
        out[rows] = part
    return out


class _Fill(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, filler: Filler) -> Tensor:
        ctx.save_for_backward(x)
        ctx.filler = filler
        return core.fill(x.detach(), filler)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return pull_back(gradient, ctx.saved_tensors[0], ctx.filler), None


# A traced graph cannot hold the method, whose shapes depend on the data, so it holds these two
# operators. Exported programs refer to them: their names and arguments must not change.


@torch.library.custom_op("torchimpute::fill", mutates_args=())
def _fill(x: Tensor, reference: list[Tensor], options: str) -> Tensor:
    return core.fill(x.detach(), prepare(x, Reference.from_tensors(reference), _from_text(options)))


@torch.library.custom_op("torchimpute::pull_back", mutates_args=())
def _pull_back(gradient: Tensor, x: Tensor, reference: list[Tensor], options: str) -> Tensor:
    filler = prepare(x, Reference.from_tensors(reference), _from_text(options))
    autograd = torch.DispatchKey.AutogradFunctionality  # switched off inside an operator
    with torch._C._SetExcludeDispatchKeyGuard(autograd, False), torch.no_grad():
        return pull_back(gradient, x, filler)


def _remember(ctx: Any, inputs: tuple[Tensor, list[Tensor], str], output: Tensor) -> None:
    x, reference, ctx.options = inputs
    ctx.save_for_backward(x, *reference)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, list[None], None]:
    x, *reference = ctx.saved_tensors
    return _pull_back(gradient, x, reference, ctx.options), [None] * len(reference), None


_fill.register_fake(lambda x, *_: x.new_empty(x.shape))
_pull_back.register_fake(lambda gradient, *_: gradient.new_empty(gradient.shape))
_fill.register_autograd(_backward, setup_context=_remember)


def to_text(options: Options) -> str:
    return json.dumps(dataclasses.asdict(options))


@functools.lru_cache(64)
def _from_text(text: str) -> Options:
    return Options(**json.loads(text))
