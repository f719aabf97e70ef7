"""`Imputer`, a layer that is fitted once, and `impute`, which fits and fills in one call."""

import itertools
import os
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor, nn

from . import _engines, _notices, _portable
from ._core.batch import UNKNOWN_ROW
from ._model import inspection, operator, saving
from ._model.findings import Finding, RowsLeft
from ._model.fitted import Fitted, learn
from ._model.replay import for_own_rows
from ._options import Options, documents_options, with_present_defaults
from ._runtime.devices import available
from ._tables import reading
from ._tables.arrays import Table, read_row_numbers
from ._tables.batches import is_stream
from ._tables.columns import Column, passed
from ._tables.embedding import Encoded
from ._tables.frames import Frame
from ._tables.lazy import engine_of

__all__ = ["Explanation", "Imputer", "impute"]

NO_TORCHSCRIPT = (
    "TorchScript cannot record an Imputer, so torch.jit.trace, torch.jit.script and ONNX's "
    "dynamo=False cannot; use torch.export.export, on the imputer or on its portable()"
)


class Explanation(NamedTuple):
    """A filled table, and what lies behind each fill.

    For a data frame, `neighbors` and `fallback` are arrays, and the rest are frames.

    Attributes:
        values: The filled table; (..., columns).
        std: Each filled cell's predictive standard deviation; 0 at observed cells.
        missing: True at the cells that were filled.
        neighbors: Row numbers in the fitted table, nearest first; (..., K). -1 where a row is
            complete or has too few donors.
        alpha: The penalty λ behind each filled cell; NaN where there was none.
        fallback: True for a row with a gap that was filled with nothing to go on; (...).
    """

    values: Any
    std: Any
    missing: Any
    neighbors: Any
    alpha: Any
    fallback: Any


@documents_options
class Imputer(nn.Module):
    """A layer that fills the gaps in rows from a reference, which `fit` learns once.

    It takes tensors, NumPy arrays and data frames, and returns the kind it was given. It has no
    parameters or buffers: the reference follows the module's device but never its dtype.

    Args:
        draw: In `train()` mode, give a fresh draw on each call. Like dropout, it uses torch's
            global generator, and is not part of what `save` and `state_dict` hold.
    """

    def __init__(self, *, draw: bool = False, **options: Any) -> None:
        super().__init__()
        if not isinstance(draw, bool):
            raise ValueError(f"draw={draw!r} is not valid; use True or False")
        self.draw = draw
        self._options = Options.from_keywords(options)
        self._fitted: Fitted | None = None
        self._device = available(self._options.device) or torch.device("cpu")

    @property
    def columns(self) -> tuple[Column, ...] | None:
        """The name and role of each column, if `fit` was given data frames."""
        return self._fitted.columns if self._fitted else None

    @property
    def n_codes(self) -> list[int]:
        """For each column of `encode`'s codes, the size of its `nn.Embedding`."""
        return [len(levels) + 1 for levels in fitted_of(self).encoder.levels.values()]

    def fit(self, x: Any, observed: Any = None, *, lengths: Any = None) -> Self:
        """Learn the reference from a table, which may have gaps of its own.

        x may also be a DataLoader or any iterable of batches, or of (batch, labels) pairs, or
        a lazy table of Polars, Dask, Spark or Ray. A seeded uniform sample of `max_reference` rows
        is then kept, 100,000 by default.
        """
        return self._fit(_prepare(x, observed, self._options, "x", lengths))

    def _fit(self, table: reading.Prepared, every_row: bool = False) -> Self:
        """`every_row` is filled where a model is to be fed, even one that has no reading."""
        fitted, noticed = learn(table, self._options, self._device)
        if every_row:
            fitted = fitted.replace(fitted.model.replace(leaves_empty_rows=()))
        _warn(fitted, noticed, table, table.x, _for_writing(fitted, table.whole))
        self._adopt(fitted, fitted.model.device)
        return self

    def forward(
        self, x: Any, observed: Any = None, *, rows: Any = None, lengths: Any = None
    ) -> Any:
        """x with its gaps filled; (..., columns). Gaps are NaN, or False in `observed`.

        In `train()` mode, a fitted row of a tensor is not its own donor once some of its cells are
        masked. `rows`, each row's number in the fitted table or -1, says so for any row and mode.

        `lengths` counts the steps of each series in a padded batch, (batch, steps, columns).
        Padding informs no fill, and comes back as it was, with column means for any NaN.

        A lazy table of Polars, Dask, Spark or Ray comes back as one, which its engine will fill.
        """
        if not isinstance(x, Tensor) and engine_of(x):
            drawing = (self.draw and self.training) or None
            _engines.refuse(x, observed=observed, rows=rows, lengths=lengths, draw=drawing)
            return _engines.fill(fitted_of(self), x)
        table, values = self._complete(x, observed, rows, lengths)
        return table.filled(values, self._options.add_indicator)

    def encode(
        self, x: Any, observed: Any = None, *, rows: Any = None, lengths: Any = None
    ) -> Encoded:
        """x filled as by `forward`, as tensors: standardized numbers, codes and a mask."""
        table, values = self._complete(x, observed, rows, lengths, encoding=True)
        dtype = x.dtype if isinstance(x, Tensor) and x.is_floating_point() else None
        gaps = table.gaps
        values = values if table.keys is None else values[: len(gaps)]
        found = *fitted_of(self).encoder(values, dtype or torch.get_default_dtype()), gaps
        if isinstance(x, Tensor):
            return Encoded(*map(table.rows, found))
        shape = _leading(table)
        return Encoded(*(part.reshape(*shape, part.shape[1]).to(self._device) for part in found))

    @torch.no_grad()
    def explain(
        self, x: Any, observed: Any = None, *, rows: Any = None, lengths: Any = None
    ) -> Explanation:
        """Fill x, and say how sure each fill is and where it came from."""
        table, own = self._read(x, observed, rows, lengths)
        found, gaps = fitted_of(self).explain(table.asked.numbered(own)), table.gaps
        return Explanation(
            values=table.filled(found.values),
            std=table.cells(
                found.std if isinstance(table, Table) else table.blanked(found.std), 0.0
            ),
            missing=table.cells(table.written(found.values), False),
            neighbors=table.rows(found.neighbors),
            alpha=table.cells(found.alpha, torch.nan),
            fallback=table.rows(found.fallback[: len(gaps)] & gaps.any(1)),
        )

    @torch.no_grad()
    def sample(
        self,
        x: Any,
        n: int,
        observed: Any = None,
        generator: torch.Generator | None = None,
        *,
        rows: Any = None,
        lengths: Any = None,
    ) -> Any:
        """n plausible completions of x, for multiple imputation; (n, ..., columns).

        A data frame gives a list of n frames. Without a `generator` it uses torch's global one.
        """
        if not isinstance(n, Integral) or isinstance(n, bool) or n < 1:
            raise ValueError(f"n={n!r} is not valid; use a whole number of draws, at least 1")
        if not isinstance(generator, torch.Generator | None):
            raise TypeError(
                f"generator={generator!r} is not valid; use torch.Generator().manual_seed(seed)"
            )
        table, own = self._read(x, observed, rows, lengths)
        return table.draws(fitted_of(self).draw(table.asked.numbered(own), int(n), generator))

    def portable(self, *, keep_rows: bool = False) -> nn.Module:
        """This imputer's fills as a plain module of standard operators, for tensors.

        It runs without torchimpute, and exports to ONNX. It is made to be handed on, so a model
        that holds rows of its table is refused unless `keep_rows` allows them into the module.
        """
        return _portable.portable(fitted_of(self), keep_rows)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted imputer to a file, atomically, with any rows that it holds."""
        saving.save(fitted_of(self), path)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, draw: bool = False, **overrides: Any) -> Self:
        """Read what `save` wrote. No code in the file is run.

        `overrides` may set backend, device, memory_limit, progress, add_indicator and skips.
        """
        imputer = cls(draw=draw, **overrides)
        imputer._adopt(saving.load(path, overrides), imputer._device)
        return imputer

    def extra_repr(self) -> str:
        chosen, usual = {"draw": self.draw} | vars(self._options), {"draw": False} | vars(Options())
        return ", ".join(f"{k}={v!r}" for k, v in chosen.items() if v != usual[k])

    def _read(
        self, x: Any, observed: Any, rows: Any, lengths: Any, encoding: bool = False
    ) -> tuple[Table | Frame, Tensor | None]:
        """The table, and the donor that each row is to do without."""
        if torch.jit.is_tracing():
            raise RuntimeError(NO_TORCHSCRIPT)
        fitted = fitted_of(self)
        table = _for_writing(fitted, fitted.read(x, observed, lengths))
        if encoding and isinstance(table, Frame):
            table = table._replace(skips="fill", steps=None)
        if not fitted.donors:
            return table, None
        if rows is not None:
            return table, read_row_numbers(rows, _leading(table), fitted.model.n_rows)
        if self.training and (encoding or isinstance(x, Tensor)):  # a network is being fed
            return table, torch.full_like(table.x[:, 0], UNKNOWN_ROW, dtype=torch.long)
        return table, None

    def _complete(
        self, x: Any, observed: Any, rows: Any, lengths: Any, encoding: bool = False
    ) -> tuple[Table | Frame, Tensor]:
        table, own = self._read(x, observed, rows, lengths, encoding)
        seed = None
        if self.draw and self.training:
            seed = torch.randint(2**31 - 1, (2,), device=table.x.device)  # what every compiler has
            seed = seed[0] << 31 | seed[1]
        return table, operator.forward(table, fitted_of(self), self._operands, own, seed, lengths)

    @torch.inference_mode(False)  # its tensors could never take part in a backward pass
    def _adopt(self, fitted: Fitted, device: torch.device) -> None:
        self._fitted, self._options, self._device = fitted.to(device), fitted.options, device
        self._operands = operator.Operands.of(self._fitted)
        self._packed: dict[str, Tensor] | None = None

    def _pack(self) -> dict[str, Tensor]:
        """The saved format. It is kept: a spawned process gets only handles to these tensors."""
        if self._fitted is None:
            return {}
        self._packed = self._packed or saving.pack(self._fitted)
        return self._packed

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = fn(torch.empty(0, device=self._device)).device
        if self._options.device is None and device.type in ("cpu", "cuda"):
            if self._fitted and device != self._device:
                self._adopt(self._fitted, device)
            self._device = device
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Copies, since a moving average of the weights writes into whatever a state_dict holds.
        destination.update({prefix + k: v.clone() for k, v in self._pack().items()})

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        keys = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
        if own := {key: state.pop(prefix + key) for key in saving.own_keys(keys)}:
            self._adopt(saving.unpack_state(own, self._options, prefix), self._device)
        else:
            missing += [prefix + key for key in self._pack()]
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(NO_TORCHSCRIPT)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the saved format, and so names none of the model's classes."""
        state = {
            k: v for k, v in super().__getstate__().items() if k not in ("_operands", "_packed")
        }
        if self._fitted is None:
            return state
        return state | {"_fitted": self._pack()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = Options(**with_present_defaults(vars(state["_options"])))
        super().__setstate__({"draw": False} | state | {"_fitted": None, "_options": options})
        if state["_fitted"]:
            fitted = saving.unpickle(state["_fitted"], options)
            self._adopt(fitted, fitted.model.device)


def _leading(table: Table | Frame) -> tuple[int, ...]:
    return table.leading if isinstance(table, Table) else (len(table.x),)


def fitted_of(imputer: Imputer) -> Fitted:
    """What the imputer has learnt, for the package's other fronts."""
    if imputer._fitted is None:
        raise RuntimeError("this Imputer is not fitted; call fit(table) or load a saved one")
    return imputer._fitted


@documents_options
def impute(
    x: Any, reference: Any = None, *, observed: Any = None, lengths: Any = None, **options: Any
) -> Any:
    """x with its gaps filled, as the same kind of tensor, array, data frame or lazy table.

    Args:
        x: The table; (..., columns). Gaps are NaN, or null in a data frame.
        reference: The rows to learn from, or an iterable of batches. By default, x itself.
        observed: Booleans of x's shape, False at the gaps, for data without NaN.
        lengths: The steps of each series, if x is a padded batch of (batch, steps, columns).
    """
    if "draw" in options:
        raise TypeError("draw is for a layer; for draws, call Imputer().fit(x).sample(x, n)")
    chosen = Options.from_keywords(options)
    if engine_of(x):
        _engines.refuse(x, observed=observed, lengths=lengths)
        if chosen.causal and reference is None:
            raise ValueError(
                "a lazy table cannot be its own reference with causal=True, since its sample would "
                "hold later rows; pass earlier rows as the reference"
            )
        return Imputer(**options).fit(x if reference is None else reference)(x)
    if reference is None and is_stream(x):
        raise TypeError("x holds batches; call Imputer().fit(batches), and then fill each batch")
    if reference is None and 0 in getattr(x, "shape", ())[:-1]:  # nothing to learn from or to fill
        rows = reading.read_alone(x, observed, chosen)
        return rows.filled(rows.x.clone(), chosen.add_indicator)
    home = available(chosen.device) or torch.device("cpu")
    if reference is None:
        table = reading.prepare(x, observed, chosen, "x", lengths=lengths)
    else:
        table = _prepare(reference, None, chosen, "reference")
    fitted, noticed = learn(table, chosen, home, lasting=False)
    if reference is None:
        fitted, noticed = for_own_rows(fitted, noticed, table)
    rows = table.whole if reference is None else fitted.read(x, observed, lengths)
    rows = _for_writing(fitted, rows)
    padding = rows.padding if isinstance(rows, Table) else None
    real = rows.x if padding is None else rows.x[: len(padding)][~padding]
    _warn(fitted, noticed, table, real, rows)
    return rows.filled(fitted.complete(rows.asked), chosen.add_indicator)


def _prepare(
    data: Any, observed: Any, options: Options, name: str, lengths: Any = None
) -> reading.Prepared:
    if not engine_of(data):
        return reading.prepare(data, observed, options, name, lengths=lengths)
    _engines.refuse(data, observed=observed, lengths=lengths)
    return _engines.prepare(data, options, name)


def _for_writing(fitted: Fitted, rows: Table | Frame) -> Table | Frame:
    return rows if isinstance(rows, Table) else fitted.for_writing(rows, "frames")


def _warn(
    fitted: Fitted,
    noticed: Iterable[Finding],
    table: reading.Prepared,
    rows: Tensor,
    written: Table | Frame,
) -> None:
    """Warn of what the fit noticed, and of empty ones among the `rows` that are to be filled."""
    if fitted.model.clock is None and fitted.model.side is None:
        noticed = itertools.chain(noticed, inspection.empty_rows(rows))
    if isinstance(written, Frame) and written.left is not None and written.left.any():
        noticed = itertools.chain(noticed, [RowsLeft(int(written.left.sum()))])
    if (left := fitted.skipped(written.asked)) is not None:
        skips = fitted.model.stages[-1].rules.skips
        noticed = itertools.chain(noticed, inspection.skipped(skips, left))
    _notices.warn(noticed, table.names, passed(table.columns or ()))
