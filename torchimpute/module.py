"""`Imputer`, a layer that is fitted once, and `impute`, which fits and fills in one call."""

import dataclasses
import inspect
import os
from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from . import _fitted, _operator, _storage, _streams
from ._columns import Column
from ._core import draws, fill
from ._fitted import Fitted
from ._options import Options

Front = TypeVar("Front")


def documents_options(front: Front) -> Front:
    """Append the options' documentation to that of a function or class that takes them."""
    listed = inspect.cleandoc(Options.__doc__ or "").partition("Attributes:")[2]
    front.__doc__ = f"{inspect.cleandoc(front.__doc__ or '')}\n\nKeyword Args:{listed}"
    return front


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
        fallback: True for a row that was filled without neighbours; (...).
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
    """

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._configure(Options.from_keywords(options))
        self._fitted: Fitted | None = None
        self._device = _fitted.available(self._options.device) or torch.device("cpu")

    @property
    def columns(self) -> tuple[Column, ...] | None:
        """The name and role of each column, if `fit` was given data frames."""
        return self._fitted.columns if self._fitted else None

    def fit(self, x: Any, observed: Any = None) -> Self:
        """Learn the reference from a table, which may have gaps of its own.

        x may also be a DataLoader or any iterable of batches, or of (batch, labels) pairs. A
        seeded uniform sample of `max_reference` rows is then kept, 100,000 by default.
        """
        return self._fit(x, observed, "x", std=True)

    def forward(self, x: Any, observed: Any = None) -> Any:
        """x with its gaps filled; (..., columns). Gaps are NaN, or False in `observed`."""
        fitted = self._state()
        table = fitted.read(x, observed)
        values = _operator.fill(table.x, fitted.reference, self._options, self._text)
        return table.filled(values, self._options.add_indicator)

    @torch.no_grad()
    def explain(self, x: Any, observed: Any = None) -> Explanation:
        """Fill x, and say how sure each fill is and where it came from."""
        fitted = self._state()
        table = fitted.read(x, observed)
        filler = _operator.prepare(table.x, fitted.reference, self._options)
        found = fill.explain(table.x.detach(), filler)
        return Explanation(
            values=table.filled(found.values),
            std=table.cells(found.std, 0.0),
            missing=table.cells(table.x.isnan(), False),
            neighbors=table.rows(found.neighbors),
            alpha=table.cells(found.alpha, torch.nan),
            fallback=table.rows(found.fallback),
        )

    @torch.no_grad()
    def sample(
        self, x: Any, n: int, observed: Any = None, generator: torch.Generator | None = None
    ) -> Any:
        """n plausible completions of x, for multiple imputation; (n, ..., columns).

        A data frame gives a list of n frames. Without a `generator`, every call draws the same.
        """
        if not isinstance(n, Integral) or isinstance(n, bool) or n < 1:
            raise ValueError(f"n={n!r} is not valid; use a whole number of draws, at least 1")
        if not isinstance(generator, torch.Generator | None):
            raise TypeError(
                f"generator={generator!r} is not valid; use torch.Generator().manual_seed(seed)"
            )
        fitted = self._state()
        table = fitted.read(x, observed)
        filler = _operator.prepare(table.x, fitted.reference, self._options)
        generator = generator or torch.Generator().manual_seed(0)
        return table.draws(draws.draw(table.x.detach(), filler, int(n), generator))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted imputer to a file, atomically. The file contains the reference rows."""
        _storage.write(_storage.pack(self._state(), self._options), path)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **overrides: Any) -> Self:
        """Read what `save` wrote. No code in the file is run.

        `overrides` may set backend, device, memory_limit, progress and add_indicator.
        """
        imputer, free = cls(**overrides), (*_storage.RUNTIME, "add_indicator")
        if fixed := sorted(overrides.keys() - free):
            raise TypeError(f"{fixed[0]} was fixed at fit; load can set {', '.join(free)}")
        imputer._restore(_storage.read(path), os.fspath(path))
        imputer._configure(dataclasses.replace(imputer._options, **overrides))
        return imputer

    def extra_repr(self) -> str:
        chosen, usual = vars(self._options), vars(Options())
        return ", ".join(f"{k}={v!r}" for k, v in chosen.items() if v != usual[k])

    def _configure(self, options: Options) -> None:
        self._options, self._text = options, _operator.to_text(options)

    def _state(self) -> Fitted:
        if self._fitted is None:
            raise RuntimeError("this Imputer is not fitted; call fit(table) or load a saved one")
        return self._fitted

    # Tensors made in inference mode could never take part in a backward pass.
    @torch.inference_mode(False)
    def _fit(self, x: Any, observed: Any, name: str, std: bool) -> Self:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            prepared = _fitted.prepare(x, observed, self._options, name)
            self._fitted = _fitted.learn(prepared, self._device, std)
        self._device = self._fitted.reference.donors.device
        return self

    @torch.inference_mode(False)
    def _restore(self, state: Any, source: str) -> None:
        self._fitted, options = _storage.unpack(state, self._options, source)
        self._configure(options)
        self._move(self._device)

    @torch.inference_mode(False)
    def _move(self, device: torch.device) -> None:
        self._device = device
        if self._fitted:
            self._fitted = self._fitted._replace(reference=self._fitted.reference.to(device))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = fn(torch.empty(0, device=self._device)).device
        if self._options.device is None and device.type in ("cpu", "cuda"):
            self._move(device)
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._fitted:
            state = _storage.pack(self._fitted, self._options)
            destination.update({prefix + key: tensor for key, tensor in state.items()})

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        own = {key: state.pop(prefix + key) for key in _storage.KEYS if prefix + key in state}
        if own:
            self._restore(own, f"the state of {prefix[:-1]!r}" if prefix else "the state_dict")
        elif self._fitted:
            missing.extend(prefix + key for key in _storage.KEYS)
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)


@documents_options
def impute(x: Any, reference: Any = None, *, observed: Any = None, **options: Any) -> Any:
    """x with its gaps filled, as the same kind of tensor, array or data frame.

    Args:
        x: The table; (..., columns). Gaps are NaN, or null in a data frame.
        reference: The rows to learn from, or an iterable of batches. By default, x itself.
        observed: Booleans of x's shape, False at the gaps, for data without NaN.
    """
    imputer = Imputer(**options)
    if reference is not None:
        return imputer._fit(reference, None, "reference", std=False)(x, observed)
    if _streams.is_stream(x):
        raise TypeError("x holds batches; call Imputer().fit(batches), and then fill each batch")
    if 0 in getattr(x, "shape", ())[:-1]:  # nothing to learn from, and nothing to fill
        table = _fitted.read_alone(x, observed, imputer._options)
        return table.filled(table.x.clone(), imputer._options.add_indicator)
    return imputer._fit(x, observed, "x", std=False)(x, observed)
