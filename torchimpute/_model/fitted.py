"""What every front holds: a model, with the columns and options that it was fitted with."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from .. import _kernels
from .._core.encodings import TooManyCategories
from .._options import Options
from .._runtime.devices import available
from .._tables import reading
from .._tables.arrays import refuse_infinity
from .._tables.columns import Column, Label, used
from .fill import Filler
from .findings import Finding
from .fit import fit
from .model import Model


class Fitted:
    def __init__(self, model: Model, columns: tuple[Column, ...] | None, options: Options) -> None:
        self.model, self.options = model, options
        self.columns = columns  # None unless the table was a data frame
        self.read = reading.Reader(columns, self.width, options)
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
        model, noticed = fit(x, table.categorical, table.options, backend, std=std)
    except TooManyCategories as error:
        column = table.names[int(error.column)]
        raise TooManyCategories(cast(int | str, column), error.count) from None
    if table.numbers is not None:
        rows = table.numbers.to(x.device)[model.reference.rows]
        model = model.replace(reference=model.reference.replace(rows=rows))
    return Fitted(model, table.columns, options), noticed


def _pairs(x: Tensor, donors: int) -> int:
    """The size of a search: x's incomplete rows, judged by a sample, times the donors."""
    step = len(x) // 1024
    return donors * (step * int(x[::step].isnan().any(1).sum()) if step > 1 else len(x))
