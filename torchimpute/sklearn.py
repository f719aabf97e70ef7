"""`LLSImputer`, a scikit-learn transformer that can stand in for `KNNImputer`."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ._extras import require
from ._options import HELP, Options, documents_options, with_present_defaults
from ._tables import frames, reading
from .module import Imputer, fitted_of

require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["LLSImputer"]


@documents_options
@dataclass(kw_only=True, repr=False, eq=False)
class LLSImputer(TransformerMixin, BaseEstimator):
    """Fills missing values by local least squares. Fitted on data frames, it returns them.

    Args:
        keep_empty_features: Keep the columns that had no value at `fit`. If False they are
            dropped, as `KNNImputer` does by default.
        copy: If False, a writable array of floats is filled in place.

    Attributes:
        imputer_: The fitted `Imputer`, for `explain`, `sample` and `save`.
        n_features_in_: The number of columns at `fit`.
        feature_names_in_: Their names, if they were all strings.
    """

    missing_values: Any = np.nan
    keep_empty_features: bool = True
    copy: bool = True
    method: str = Options.method
    n_neighbors: int | None = Options.n_neighbors
    keep_rows: bool | str = Options.keep_rows
    alpha: Any = Options.alpha
    weights: str = Options.weights
    standardize: bool = Options.standardize
    bounds: Any = Options.bounds
    categorical: Any = Options.categorical
    ordinal: Any = Options.ordinal
    snap: bool = Options.snap
    skips: str | None = Options.skips
    time: Any = Options.time
    group: Any = Options.group
    max_gap: Any = Options.max_gap
    causal: bool = Options.causal
    censored: Any = Options.censored
    add_indicator: bool = Options.add_indicator
    backend: str = Options.backend
    device: Any = Options.device
    max_reference: int | None = Options.max_reference
    memory_limit: int | None = Options.memory_limit
    progress: bool | str = Options.progress

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the reference from X. y is ignored."""
        options = {name: getattr(self, name) for name in HELP}
        options |= {"missing_values": self._markers(), "skips": self.skips or "fill"}
        imputer = Imputer(**options)
        if frames.is_frame(X):
            validate_data(self, X, skip_check_array=True)
        table = self._checked(X, reset=True)
        self.imputer_ = imputer._fit(reading.prepare(table, None, imputer._options, "x"), True)
        return self

    def transform(self, X: Any) -> Any:
        """X with its gaps filled, followed by the indicators if `add_indicator` is set."""
        check_is_fitted(self, "imputer_")
        table, kept = self._checked(X, reset=False), self._kept()
        if frames.is_frame(table):
            filled = self.imputer_(self._in_order(table))
            return filled if kept.all() else frames.wrap(filled)[:, kept.nonzero()[0]].to_native()
        if not self._used().all():
            raise TypeError("this LLSImputer passes some columns through; give it a data frame")
        filled = self.imputer_(table)
        if not self.copy and table.flags.writeable and table.shape == filled.shape:
            table[...] = filled
            filled = table
        return filled if kept.all() else filled[:, kept]

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the columns that `transform` returns."""
        check_is_fitted(self, "imputer_")
        names = OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        marks = [frames.indicator_name(name) for name in names[self._used()]]
        kept = self._kept()
        return np.array([*names, *marks], object)[: len(kept)][kept]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In format 1, which had no `time`, the marker was not among the options of `imputer_`."""
        super().__setstate__(with_present_defaults(state))
        if "imputer_" in state and "time" not in state:
            fitted = fitted_of(self.imputer_).replace(missing_values=self._markers())
            self.imputer_._adopt(fitted, fitted.model.device)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _checked(self, X: Any, reset: bool) -> Any:
        if frames.is_frame(X) and (reset or self.imputer_.columns):
            return X
        floats = [np.float64, np.float32, np.float16]
        return validate_data(self, X, reset=reset, dtype=floats, ensure_all_finite=False)

    def _markers(self) -> Any:
        """`missing_values` as `Imputer` takes it. NaN, None and pandas.NA are gaps in any case."""
        marker = self.missing_values
        if isinstance(marker, bool | np.bool_):
            return int(marker)
        is_value = np.isscalar(marker) and marker == marker
        return marker if is_value or isinstance(marker, Collection) else None

    def _in_order(self, frame: Any) -> Any:
        """Exactly the columns of `fit`, in their order, since later steps go by position."""
        names = [column.name for column in self.imputer_.columns or ()]
        return frames.select(frames.wrap(frame), names, "X").to_native()

    def _used(self) -> np.ndarray:
        """For each column of the input, whether it is filled rather than passed through."""
        if self.imputer_.columns is None:
            return np.ones(self.n_features_in_, bool)
        return np.array([column.role != "passed" for column in self.imputer_.columns])

    def _kept(self) -> np.ndarray:
        """For each column that the imputer returns, whether `transform` does."""
        used, fitted = self._used(), fitted_of(self.imputer_)
        kept = np.ones(len(used) + used.sum() * fitted.options.add_indicator, bool)
        if not self.keep_empty_features:
            kept[used.nonzero()[0]] = ~fitted.model.encoding.empty.cpu().numpy()
        return kept
