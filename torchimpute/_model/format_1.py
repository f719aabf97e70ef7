"""What version 0.1.0 stored: twenty tensors, in files, checkpoints, pickles and programs."""

import math
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch import Tensor

from .._core import parts
from .._tables.columns import Column

ENCODING = (
    "source", "level", "offset", "scale", "first", "fences", "empty", "categorical", "slots",
)  # fmt: skip
TENSORS = (
    *ENCODING, "donors", "known", "rows", "bounds", "alphas", "average", "mean", "precision",
    "relevance", "blend", "noise",
)  # fmt: skip
NEIGHBORS = {"auto": 64, "rlls": 20, "lls": 20, "knn": 5}


def migrate(
    header: Mapping[str, Any], old: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The same model in format 2. The numbers here are the constants that its code had."""
    options, tensors = header["options"], {}

    def part(path: str, **fields: Any) -> dict[str, Any]:
        own = {name: value for name, value in fields.items() if isinstance(value, Tensor)}
        tensors.update({f"{path}.{name}": tensor for name, tensor in own.items()})
        return {"part": path.rpartition(".")[2]} | fields | dict.fromkeys(own, parts.TENSOR)

    def optional(name: str) -> Tensor | None:
        return old[name] if old[name].numel() else None

    method = options["method"]
    penalties = {"alphas": old["alphas"], "relative": options["alpha"] == "gcv"}
    constants = {"inflation": 1.4, "margin": 1.001, "sharpness": 8.0, "doubt": 0.05}
    gaussian = {"mean": old["mean"], "precision": old["precision"], "shrinkage": 0.0}
    overall = {"gaussian": gaussian} if old["precision"].numel() else {}
    estimators: dict[str, Any] = {
        "auto": {"local_ridge": penalties | constants}
        | (overall or {"column_mean": {"mean": old["mean"]}}),
        "rlls": {"rlls": penalties},
        "lls": {"lls": {}},
        "knn": {"knn": {"by_distance": options["weights"] == "distance"}},
    }
    gain, floor, variance = old["noise"].clone()
    model = {
        "part": "model",
        "encoding": part(
            "encoding",
            **{name: old[name] for name in (*ENCODING, "bounds")},
            standardized=options["standardize"],
        ),
        "reference": part(
            "reference",
            donors=old["donors"],
            known=optional("known"),
            rows=old["rows"],
            mean=old["average"],
            variance=variance,
            relevance=optional("relevance"),
            apart=None,
            n_neighbors=options["n_neighbors"] or NEIGHBORS[method],
            edge=method == "auto",
            even_share=0.2,
        ),
        "estimators": {"part": "tuple"}
        | {name: part(f"estimators.{name}", **own) for name, own in estimators[method].items()},
        "blend": part("blend", weights=old["blend"]),
        "calibration": part(
            "calibration",
            gain=gain,
            floor=floor,
            ceiling=floor + math.inf,
            least=0 * floor,
            reach=None,
        ),
    }
    return {**header, "model": model}, tensors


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
