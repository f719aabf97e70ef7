"""What version 0.1.0 stored: twenty tensors, in files, checkpoints, pickles and programs."""

import math
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch import Tensor

from ..._tables.columns import Column
from .format_2 import Stored

ENCODING = (
    "source", "level", "offset", "scale", "first", "fences", "empty", "categorical", "slots",
)  # fmt: skip
TENSORS = (
    *ENCODING, "donors", "known", "rows", "bounds", "alphas", "average", "mean", "precision",
    "relevance", "blend", "noise",
)  # fmt: skip
NEIGHBORS = {"auto": 64, "rlls": 20, "lls": 20, "knn": 5}


def as_format_2(old: Mapping[str, Tensor], options: Mapping[str, Any]) -> Stored:
    """The numbers here are the constants that its code had."""

    def optional(name: str) -> Tensor | None:
        return old[name] if old[name].numel() else None

    method, (gain, floor, variance) = options["method"], old["noise"].clone()
    penalties = {"alphas": old["alphas"], "relative": options["alpha"] == "gcv"}
    constants = {"inflation": 1.4, "margin": 1.001, "sharpness": 8.0, "doubt": 0.05}
    overall = Stored("column_mean", mean=old["mean"])
    if old["precision"].numel():
        overall = Stored("gaussian", mean=old["mean"], precision=old["precision"], shrinkage=0.0)
    estimators = {
        "auto": (Stored("local_ridge", **penalties, **constants), overall),
        "rlls": (Stored("rlls", **penalties),),
        "lls": (Stored("lls"),),
        "knn": (Stored("knn", by_distance=options["weights"] == "distance"),),
    }
    encoding = {name: old[name] for name in (*ENCODING, "bounds")}
    return Stored(
        "model",
        encoding=Stored("encoding", **encoding, standardized=options["standardize"]),
        reference=Stored(
            "reference",
            donors=old["donors"],
            known=optional("known"),
            rows=old["rows"],
            mean=old["average"],
            variance=variance,
            relevance=optional("relevance"),
            n_neighbors=options["n_neighbors"] or NEIGHBORS[method],
            edge=method == "auto",
            even_share=0.2,
        ),
        estimators=estimators[method],
        blend=Stored("blend", weights=old["blend"]),
        calibration=Stored(
            "calibration", gain=gain, floor=floor, ceiling=floor + math.inf, least=0 * floor
        ),
    )


class Record(tuple):  # type: ignore[type-arg]
    """Stands for the named tuples in a pickled `Imputer`."""

    def __new__(cls, *fields: Any) -> "Record":
        return super().__new__(cls, fields)


def _alias(module: str, **classes: type) -> None:
    """Let pickle find classes in a module that is no more."""
    name = f"torchimpute.{module}"
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(classes)


_alias("_columns", Column=Column)
_alias("_fitted", Fitted=Record)
_alias("_core.reference", Reference=Record)
_alias("_core.encoding", Encoding=Record)
