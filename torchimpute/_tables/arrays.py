"""From a tensor or an array to a checked table of floats, and back to the same kind."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._core.batch import Batch, Keys
from .lazy import refuse_lazy

WITH_FLOAT64 = ("cpu", "cuda", "meta")  # rows on another kind of device are filled on the CPU
REMEDIES = {"Series": "pass a data frame: to_frame() makes it a column, and to_frame().T a row"}


class Table(NamedTuple):
    """An array or tensor as the core takes it."""

    # (rows, columns) with NaN at the gaps; may share memory with the input. Rows beyond those of
    # the `source` are evidence only.
    x: Tensor
    leading: tuple[int, ...]  # the input's shape without its last dimension
    numpy: bool
    keys: Keys | None = None
    source: Tensor | None = None  # x as it came, if it has keys or padding
    aside: tuple[int, ...] = ()  # the time and group columns, which are 0 in x
    home: torch.device | None = None  # the input's device, if x had to move to the CPU
    padding: Tensor | None = None  # (rows,) True at the steps that are no data, and NaN in x

    @property
    def asked(self) -> Batch:
        return Batch(self.x, self.keys)

    @property
    def given(self) -> Tensor:
        return self.x if self.source is None else self.source

    @property
    def gaps(self) -> Tensor:
        gaps = self._own(self.x).isnan()
        return gaps if self.padding is None else gaps & self.given.isnan()

    def with_padding(self, padding: Tensor) -> "Table":
        x = self.x.masked_fill(padding[:, None], torch.nan)
        return self._replace(x=x, source=self.x, padding=padding)

    def with_keys(self, x: Tensor, columns: Sequence[int], keys: Keys) -> "Table":
        """The time and group `columns` become 0, since a constant is neither filled nor used."""
        if columns:
            x = x.index_fill(1, x.new_tensor(columns, dtype=torch.long), 0.0)
        return self._replace(x=x, keys=keys, source=self.given, aside=tuple(columns))

    def written(self, values: Tensor) -> Tensor:
        """True at the gaps that `values` fills."""
        return self.gaps & ~self._own(values).isnan()

    def filled(self, values: Tensor, indicator: bool = False) -> Any:
        values = self._restored(values)
        if indicator:  # not by `cat`, which fails on float16 under bfloat16 autocast
            values = values.repeat(1, 2)
            values[:, self.x.shape[1] :] = self.gaps
        return self.rows(values)

    def cells(self, result: Tensor, blank: float) -> Any:
        result = self._own(result)
        return self.rows(result if self.padding is None else result.where(self.gaps, blank))

    def rows(self, result: Tensor) -> Any:
        """A result with one entry for each row, in the input's leading shape and kind."""
        if len(self.leading) != 1:
            result = self._own(result).reshape((*self.leading, *result.shape[1:]))
        return self._like_input(result)

    def draws(self, values: Tensor) -> Any:
        shape = len(values), *self.leading, values.shape[-1]
        return self._like_input(self._restored(values).reshape(shape))

    def _like_input(self, result: Tensor) -> Any:
        if self.home is not None:
            return (result.float() if result.dtype == torch.float64 else result).to(self.home)
        return result.numpy() if self.numpy else result

    def _restored(self, values: Tensor) -> Tensor:
        if (source := self.source) is None:
            return values
        values = values[..., : len(source), :]
        if self.aside:
            values = values.clone()
            values[..., self.aside] = source[:, self.aside]
        if self.padding is not None:
            values = source.where(self.padding[:, None] & ~source.isnan(), values)
        return values

    def _own(self, result: Tensor) -> Tensor:
        """Without the rows that were evidence only."""
        return result if self.keys is None else result[: len(self.given)]


def read_array(data: Any, observed: Any = None, name: str = "x") -> Table:
    """Check `data`, of shape (..., columns). What lies where `observed` is False is never read."""
    if observed is None and _is_ready(data):
        return Table(data, (data.shape[0],), False)
    if isinstance(data, np.ma.MaskedArray):
        unmasked = ~np.ma.getmaskarray(data)
        observed = (
            unmasked if observed is None else read_mask(observed, data.shape).numpy() & unmasked
        )
    away = isinstance(data, Tensor) and data.device.type not in WITH_FLOAT64
    x = _floats(data.cpu() if away else data, name)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}; pass a table of shape (rows, columns) with at "
            "least one column"
        )
    if observed is not None:
        x = x.where(read_mask(observed, x.shape).to(x.device), torch.nan)
    rows, leading = x.reshape(-1, x.shape[-1]), tuple(x.shape[:-1])
    return Table(rows, leading, not isinstance(data, Tensor), home=data.device if away else None)


def read_row_numbers(rows: Any, leading: tuple[int, ...], most: int | None) -> Tensor:
    """`rows=`, flattened as the table is. They lie below `most`, if that is known."""
    own = rows if isinstance(rows, Tensor) else torch.from_numpy(np.array(rows, order="C"))
    if own.numel() and (own.is_floating_point() or own.is_complex() or own.dtype == torch.bool):
        raise TypeError(f"rows has dtype {own.dtype}; pass whole numbers")
    if own.shape != leading:
        raise ValueError(
            f"rows has shape {tuple(own.shape)} and x has rows of shape {leading}; pass each "
            "row's number in the fitted table, or -1"
        )
    own = (own if own.device.type in WITH_FLOAT64 else own.cpu()).flatten().long()
    if torch.compiler.is_compiling():  # a graph cannot branch on values
        return own
    if len(wrong := own[(own < -1) | (own >= (most or 2**62))]):
        raise ValueError(
            f"rows holds {int(wrong[0])}, which is no row of the fitted table; count its rows from "
            "0, whatever a frame's index says, and pass -1 for a row that is not among them"
        )
    return own


def blank_markers(x: Tensor, markers: Tensor | None) -> Tensor:
    """x with NaN wherever it holds one of its column's `markers`, which are (markers, columns)."""
    if markers is None:
        return x
    return x.masked_fill((x[:, None] == markers.to(x)).any(1), torch.nan)


def refuse_infinity(x: Tensor, name: str = "x", columns: Sequence[Any] | None = None) -> None:
    if x.isinf().any():
        row, column = x.isinf().nonzero()[0].tolist()
        raise ValueError(
            f"{name} holds {x[row, column].item()} at row {row}, column "
            f"{columns[column] if columns else column!r}; replace infinite values with NaN to have "
            "them filled, or with finite numbers"
        )


def refuse_ragged(data: Any, name: str) -> None:
    if isinstance(data, PackedSequence):
        kind, remedy = "PackedSequence", "pad_packed_sequence(x, batch_first=True) gives both"
    elif isinstance(data, Tensor) and data.is_nested:
        kind, remedy = "nested tensor", "x.to_padded_tensor(0.0) gives the first"
    else:
        return
    raise TypeError(f"{name} is a {kind}; pass a padded tensor and lengths=: {remedy}")


def _is_ready(data: Any) -> bool:
    """What a network passes on every call, which has time for few checks."""
    plain = type(data) is Tensor and data.layout is torch.strided and not data.is_nested
    here = plain and (data.is_cpu or data.is_cuda) and data.is_floating_point()
    return here and data.ndim == 2 and data.shape[1] > 0


def _floats(data: Any, name: str) -> Tensor:
    refuse_ragged(data, name)
    sparse = sys.modules.get("scipy.sparse")
    layout = getattr(data, "layout", torch.strided)
    if layout != torch.strided or (sparse and sparse.issparse(data)):
        raise TypeError(
            f"{name} is sparse, so its absent cells could be zeros or gaps; pass a dense table "
            "with NaN at the gaps"
        )
    if not isinstance(data, Tensor):
        data = _from_array(data, name)
    if data.is_complex():
        raise TypeError(f"{name} is complex; pass its real and imaginary parts as columns")
    return data if data.is_floating_point() else data.double()


def _from_array(data: Any, name: str) -> Tensor:
    refuse_lazy(data, name)
    kind = type(data).__name__
    if kind in REMEDIES or not (hasattr(data, "__array__") or isinstance(data, list | tuple)):
        remedy = REMEDIES.get(kind, "pass a tensor, an array or a data frame")
        raise TypeError(f"{name} is a {kind}, not a table; {remedy}")
    try:
        array = np.asarray(data)
        if array.dtype == object and not any(isinstance(cell, str | bytes) for cell in array.flat):
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} is not a table of numbers ({error}); pass a tensor, an array or a data frame"
        ) from error
    if array.dtype.kind not in "biufc":
        raise TypeError(
            f"{name} holds text or other values that are not numbers (dtype {array.dtype}); "
            "convert them, or pass a data frame, where text columns are categories"
        )
    dtype = np.float64 if array.dtype == np.longdouble else array.dtype.newbyteorder("=")
    array = np.require(array, dtype, ["C", "W"])
    return torch.from_numpy(array if min(array.strides, default=0) >= 0 else array.copy())


def read_mask(
    mask: Any, shape: Sequence[int], name: str = "observed", meaning: str = "where observed"
) -> Tensor:
    """Booleans of this shape, from a tensor or anything that NumPy takes."""
    mask = mask if isinstance(mask, Tensor) else np.array(mask, order="C")
    if mask.dtype != (torch.bool if isinstance(mask, Tensor) else bool):
        raise TypeError(f"{name} has dtype {mask.dtype}; pass booleans, True {meaning}")
    if mask.shape != tuple(shape):
        raise ValueError(
            f"{name} has shape {tuple(mask.shape)} and the table has shape {tuple(shape)}; "
            "pass one boolean for each cell"
        )
    return torch.as_tensor(mask)
