"""What every front holds: a model, with the columns and options that it was fitted with."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from .. import _kernels
from .._core.backend import Backend
from .._core.encodings import TooManyCategories
from .._core.temporal.clock import Keys
from .._options import Options
from .._runtime.devices import available
from .._tables import reading
from .._tables.arrays import refuse_infinity
from .._tables.columns import Column, Label, used
from . import draws, fill, fill_in_context, inspection
from .fill import Filled, Filler
from .findings import Finding
from .fit import fit
from .fit_in_context import fit_in_context
from .model import Model


class Fitted:
    def __init__(self, model: Model, columns: tuple[Column, ...] | None, options: Options) -> None:
        self.model, self.options = model, options
        self.columns = columns  # None unless the table was a data frame
        clock = model.context.clock if model.context else None
        self.read = reading.Reader(columns, self.width, options, clock)
        self._fillers: dict[tuple[torch.device, str], Filler] = {}

    @property
    def width(self) -> int:
        return self.model.encoding.first.shape[0]

    @property
    def names(self) -> Sequence[Label]:
        """Of the columns that are used; an array's are their positions."""
        return [column.name for column in used(self.columns)] if self.columns else range(self.width)

    def filler(self, x: Tensor) -> Filler:
        """Check x, and choose the device and the back end for it. Each pair is prepared once."""
        refuse_infinity(x)
        device = x.device if x.is_cuda and self.options.device is None else self.model.device
        backend = _kernels.choose(self.options, device, _pairs(x, len(self.model.reference.donors)))
        if (key := (device, backend.name)) not in self._fillers:
            with torch.inference_mode(False), torch.no_grad():
                model = self.model if device == self.model.device else self.model.to(device)
                self._fillers[key] = Filler.prepare(model, self.options, backend)
        return self._fillers[key]._replace(backend=backend)

    def explain(self, x: Tensor, keys: Keys | None) -> Filled:
        """x filled, with what lies behind each fill. With `keys`, autograd follows the values."""
        filler = self.filler(x)
        if keys is None:
            return fill.explain(x.detach(), filler)
        traced = x.requires_grad and torch.is_grad_enabled()
        return fill_in_context.explain(
            x, keys, filler._replace(backend=Backend()) if traced else filler
        )

    def draw(self, x: Tensor, keys: Keys | None, n: int, generator: torch.Generator) -> Tensor:
        if keys is None:
            return draws.draw(x.detach(), self.filler(x), n, generator)
        return fill_in_context.draw(x.detach(), keys, self.filler(x), n, generator)

    def to(self, device: torch.device) -> "Fitted":
        """The model on `device`. A card's search is prepared now, so that no batch pays for it."""
        moved = self
        if device != self.model.device:
            moved = Fitted(self.model.to(device), self.columns, self.options)
        if device.type == "cuda":
            moved.filler(moved.model.reference.donors[:0])
        return moved


@torch.inference_mode(False)  # its tensors could never take part in a backward pass
@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def learn(
    table: reading.Prepared, options: Options, home: torch.device, std: bool = True
) -> tuple[Fitted, list[Finding]]:
    """Fit on the options' device, else on the table's GPU, else on `home`."""
    x = table.x.to(available(options.device) or (table.x.device if table.x.is_cuda else home))
    backend = _kernels.choose(
        options, x.device, _pairs(x, min(len(x), options.max_reference or len(x)))
    )
    try:
        if table.keys is None:
            model, noticed = fit(x, table.categorical, table.options, backend, std=std)
        else:
            model, noticed = fit_in_context(
                x, table.keys, table.categorical, table.options, backend, std
            )
    except TooManyCategories as error:
        column = table.names[int(error.column)]
        raise TooManyCategories(cast(int | str, column), error.count) from None
    if table.numbers is not None:
        rows = table.numbers.to(x.device)[model.reference.rows]
        model = model.replace(reference=model.reference.replace(rows=rows))
    return Fitted(model, table.columns, options), noticed + inspection.hints(table)


def _pairs(x: Tensor, donors: int) -> int:
    """The size of a search: x's incomplete rows, judged by a sample, times the donors."""
    step = len(x) // 1024
    return donors * (step * int(x[::step].isnan().any(1).sum()) if step > 1 else len(x))
