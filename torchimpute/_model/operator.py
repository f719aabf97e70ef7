"""Filling as one operator, for `torch.compile` and `torch.export`.

A traced graph cannot hold the method, whose shapes depend on the data. Exported programs refer to
these operators, so their names and arguments must not change; an optional one may be added.
"""

import json
import uuid
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import parts
from .._options import RUNTIME, Options
from .._tables.arrays import Table
from .._tables.frames import Frame
from . import gradients, saving
from .fitted import Fitted

UNCAPTURABLE = (torch.Tag.cudagraph_unsafe,)  # they read counts back from the GPU


class Operands(NamedTuple):
    """A model as an operator takes it, made ahead because a tracer could not work it out."""

    tensors: list[Tensor]  # a header with the model's layout, and then its tensors
    options: str

    @staticmethod
    def of(fitted: Fitted) -> "Operands":
        layout, tensors = parts.flatten(fitted.model)
        header = {"format": saving.FORMAT, "model": layout, "tensors": list(tensors)}
        header["serial"] = uuid.uuid4().hex
        options = {name: getattr(fitted.options, name) for name in (*RUNTIME, "skips")}
        if fitted.options.in_context:  # only an array's keys, which are positions, reach it
            keys = {"time": fitted.read.time or fitted.options.time, "group": fitted.read.group}
            options |= {"time": True} if fitted.columns else keys
        return Operands([saving.as_tensor(header), *tensors.values()], json.dumps(options))


def forward(
    table: Table | Frame,
    fitted: Fitted,
    operands: Operands,
    own: Tensor | None,
    seed: Tensor | None,
    lengths: Any = None,
) -> Tensor:
    """The table's rows with their gaps filled or, by a `seed`, drawn."""
    if not (torch.compiler.is_compiling() and isinstance(table, Table)):
        return fitted.complete(table.asked.numbered(own), seed)
    x = table.x.reshape(*table.leading, -1) if fitted.model.clock else table.x
    lengths = None if lengths is None or not fitted.model.clock else torch.as_tensor(lengths)
    if own is None and seed is None and lengths is None:
        return _fill(x, *operands).reshape(table.x.shape)
    return _complete(x, *operands, own, seed, lengths).reshape(table.x.shape)


@torch.library.custom_op("torchimpute::fill", mutates_args=(), tags=UNCAPTURABLE)
def _fill(x: Tensor, reference: list[Tensor], options: str) -> Tensor:
    return _run(x.detach(), _fitted(reference, options), None, None)


@torch.library.custom_op("torchimpute::complete", mutates_args=(), tags=UNCAPTURABLE)
def _complete(
    x: Tensor, reference: list[Tensor], options: str, own: Tensor | None, seed: Tensor | None,
    lengths: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return _run(x.detach(), _fitted(reference, options), own, seed, lengths)


@torch.library.custom_op("torchimpute::pull_back", mutates_args=(), tags=UNCAPTURABLE)
def _pull_back(
    gradient: Tensor, x: Tensor, reference: list[Tensor], options: str, own: Tensor | None = None,
    lengths: Tensor | None = None,
) -> Tensor:  # fmt: skip
    fitted = _fitted(reference, options)
    autograd = torch.DispatchKey.AutogradFunctionality  # switched off inside an operator
    with torch._C._SetExcludeDispatchKeyGuard(autograd, False), torch.enable_grad():
        x = x.detach().requires_grad_()
        table = fitted.read(x, None, lengths)
        batch = table.asked.numbered(own)
        # Only the gradient is wanted, so any result of the right shape spares the forward pass.
        filled = gradients.complete(batch, fitted.runners(batch), batch.x.detach())
        return torch.autograd.grad(table.filled(filled), x, gradient)[0].contiguous()


def _run(
    x: Tensor,
    fitted: Fitted,
    own: Tensor | None,
    seed: Tensor | None,
    lengths: Tensor | None = None,
) -> Tensor:
    """In context x is (..., columns), since its shape tells which rows are one series."""
    table = fitted.read(x, None, lengths)
    return table.filled(fitted.complete(table.asked.numbered(own), seed))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, reference, ctx.options, *optional = inputs
    own, _, lengths = optional or (None, None, None)
    ctx.save_for_backward(x, own, lengths, *reference)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    x, own, lengths, *reference = ctx.saved_tensors
    found = _pull_back(gradient, x, reference, ctx.options, own, lengths)
    others = len(ctx.needs_input_grad) - 2  # without an optional argument that was left out
    return found, [None] * len(reference), *[None] * others


for _operator in _fill, _complete:
    _operator.register_fake(lambda x, *_: x.new_empty(x.shape))
    _operator.register_autograd(_backward, setup_context=_remember)
_pull_back.register_fake(lambda gradient, *_: gradient.new_empty(gradient.shape))

# A program has nowhere to keep its prepared search, so that waits here, under its model's serial
# number, for as long as the program holds its header.
_prepared: dict[tuple[str, str, torch.device], Fitted] = {}


def _fitted(tensors: list[Tensor], text: str) -> Fitted:
    if tensors[0].dtype != torch.uint8:  # format 1 has no header, and so is prepared on every call
        options = Options(**json.loads(text))
        return Fitted(saving.of_format_1(tensors, options), None, options)
    header = saving.from_tensor(tensors[0])
    key = header["serial"], text, tensors[1].device
    if (fitted := _prepared.get(key)) is None:
        named = dict(zip(header["tensors"], tensors[1:], strict=True))
        model = saving.assemble(header | {"options": json.loads(text)}, named, "the program")
        fitted = _prepared[key] = Fitted(model, None, Options(**json.loads(text)))
        weakref.finalize(tensors[0], _prepared.pop, key, None)
    return fitted
