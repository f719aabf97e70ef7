"""What every front holds: a model, with the columns and options that it was fitted with."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor

from .. import _kernels
from .._core.backend import Backend
from .._core.columnwise import positions
from .._core.encodings import TooManyCategories
from .._core.seeded import mix
from .._options import Options
from .._runtime.devices import available
from .._tables import reading
from .._tables.arrays import Rows, refuse_infinity
from .._tables.columns import Column, Label, used
from .._tables.embedding import Encoder
from . import draws, draws_in_context, fill, fill_in_context, findings, inspection
from .censoring import Censoring
from .fill import Filler
from .findings import Finding
from .fit import fit
from .fit_in_context import fit_in_context
from .model import Model
from .results import Filled
from .validity import Validity, real_values


class Fitted:
    def __init__(self, model: Model, columns: tuple[Column, ...] | None, options: Options) -> None:
        self.model, self.options = model, options
        self.columns = columns  # None unless the table was a data frame
        clock = model.context.clock if model.context else None
        self.read = reading.Reader(columns, self.width, options, clock)
        self.file_flags: dict[str, Any] = {}  # how the command line read the table, for later files
        self._fillers: dict[tuple[torch.device, str], Filler] = {}

    @property
    def width(self) -> int:
        return self.model.encoding.first.shape[0]

    @property
    def names(self) -> Sequence[Label]:
        """Of the columns that are used; an array's are their positions."""
        return [column.name for column in used(self.columns)] if self.columns else range(self.width)

    @cached_property
    def encoder(self) -> Encoder:
        encoding, columns = self.model.encoding, used(self.columns or ())
        categorical = [j for j, column in enumerate(columns) if column.role == "category"]
        categorical = categorical if columns else positions(~encoding.numbers)
        sizes = [len(columns[j].categories) if columns else 0 for j in categorical]
        with torch.inference_mode(False):
            return Encoder(real_values(encoding, self.model.reference), categorical, sizes)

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

    def explain(self, rows: Rows) -> Filled:
        """The rows filled, with what lies behind each fill. Autograd follows the values."""
        x, keys, filler, std = rows.x, rows.keys, self.filler(rows.x), None
        if x.requires_grad and torch.is_grad_enabled():
            filler = filler._replace(backend=Backend())
        else:
            x = x.detach()
        if filler.model.censoring:
            x, std = filler.model.censoring.explain(x, rows.limits, keys, self.options)
        found = (
            fill.explain(x, filler, rows.own)
            if keys is None
            else fill_in_context.explain(x, keys, filler, rows.own)
        )
        return found if std is None else found._replace(std=found.std + std)

    def draw(self, rows: Rows, n: int, generator: torch.Generator, start: int = 0) -> Tensor:
        """n completions of the rows; (n, rows, columns).

        They may begin at row `start` of a table whose other parts get a generator in this state.
        """
        seed = torch.randint(2**62, (), generator=generator, device=generator.device)
        return self.draw_by_seed(rows, n, seed, start)

    def draw_by_seed(self, rows: Rows, n: int, seed: Tensor, start: int = 0) -> Tensor:
        x, keys, filler = rows.x.detach(), rows.keys, self.filler(rows.x)
        censoring, first, seed = filler.model.censoring, x, seed.to(filler.model.device)
        if censoring:
            first, _ = censoring.explain(x, rows.limits, keys, self.options)
        if keys is None:
            drawn = draws.draw(first, filler, n, seed, start, rows.own)
        else:
            drawn = draws_in_context.draw(first, keys, filler, n, seed, start, rows.own)
        if not censoring:
            return drawn
        beyond = censoring.draw(x, rows.limits, keys, self.options, mix(seed, 0), n, start)
        return beyond.where(~beyond.isnan(), drawn)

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
        model, noticed = _fit(x, table, backend, std)
    except TooManyCategories as error:
        column = table.names[int(error.column)]
        raise TooManyCategories(cast(int | str, column), error.count) from None
    if options.snap:
        model = model.replace(validity=Validity.fit(model.encoding, model.reference, options))
    if table.numbers is not None:
        rows = table.numbers.to(x.device)[model.reference.rows]
        model = model.replace(reference=model.reference.replace(rows=rows))
    model = model.replace(reference=model.reference.replace(n_rows=table.n_rows))
    return Fitted(model, table.columns, options), noticed + inspection.hints(table)


def _fit(
    x: Tensor, table: reading.Prepared, backend: Backend, std: bool
) -> tuple[Model, list[Finding]]:
    keys, categorical, options, censoring = table.keys, table.categorical, table.options, None
    if table.censored:
        censoring = Censoring.fit(x, table.censored, keys, categorical, options)
        empty = inspection.empty_columns(x)
        x, _ = censoring.explain(x, table.censored.cells, keys, options)
        if censoring.side.all():  # nothing is left to fill, so the cheapest method will do
            options, std = dataclasses.replace(options, method="knn"), False
    if keys is None:
        model, noticed = fit(x, categorical, options, backend, std=std)
    else:
        model, noticed = fit_in_context(x, keys, categorical, options, backend, std)
    if censoring is None:
        return model, noticed
    outdated = (findings.EmptyColumns, findings.LooksCensored)
    return model.replace(censoring=censoring), empty + [
        f for f in noticed if not isinstance(f, outdated)
    ]


def _pairs(x: Tensor, donors: int) -> int:
    """The size of a search: x's incomplete rows, judged by a sample, times the donors."""
    step = len(x) // 1024
    return donors * (step * int(x[::step].isnan().any(1).sum()) if step > 1 else len(x))
