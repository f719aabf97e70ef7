"""A fitted imputer as named tensors, which serve as its state_dict, its pickle and its file.

The tensor "header" holds JSON: the format, the options, the columns, the layout of the model's
parts with their constants, and a checksum of it all. Of the encoded donors only the guesses are
stored, since the rest follows from their values.
"""

import dataclasses
import json
import os
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from .._atomic import OWNER_ONLY, replacing
from .._core import parts
from .._core.donors import Reference
from .._core.encodings.encoding import Encoding
from .._options import RUNTIME, Options
from .._tables.columns import Column, used
from .fitted import Fitted
from .legacy import format_1, format_2
from .model import Model

FORMAT = 3


def pack(fitted: Fitted) -> dict[str, Tensor]:
    model = fitted.model.replace(equations=fitted.equations)
    layout, tensors = parts.flatten(_with_references(model, Reference.packed))
    tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
    options = {k: v for k, v in dataclasses.asdict(fitted.options).items() if k not in RUNTIME}
    header = {"format": FORMAT, "options": options, "columns": fitted.columns, "model": layout}
    header |= {"file_flags": fitted.file_flags, "tensors": list(tensors)}
    return {"header": as_tensor(header | {"checksum": _checksum(header, tensors)}), **tensors}


@torch.inference_mode(False)  # its tensors could never take part in a backward pass
def unpack(state: Any, machine: Options, source: str) -> Fitted:
    """The inverse of `pack`, for any format up to this one. `machine` has the runtime options."""
    try:
        header = from_tensor(state["header"])
        _refuse_newer(header["format"], source)
    except (AttributeError, LookupError, TypeError, UnicodeError, json.JSONDecodeError) as error:
        raise _unreadable(source) from error
    try:
        keys = header.get("tensors", format_1.TENSORS)
        tensors = {key: state[key].detach().contiguous().clone() for key in keys}
        if header.pop("checksum") != _checksum(header, tensors):
            raise ValueError("its contents do not match their checksum")
        model = assemble(header, tensors, source)
        options = Options(**header["options"], **{key: getattr(machine, key) for key in RUNTIME})
        return Fitted(model, _columns(header["columns"], model), options, header.get("file_flags"))
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"{source} is damaged or was changed after saving ({cause}); use another copy, or fit "
            "again"
        ) from error


def unpack_state(state: dict[str, Tensor], machine: Options, prefix: str) -> Fitted:
    """`unpack` for a state_dict's entries, which people average and cast as they do weights."""
    try:
        return unpack(
            state, machine, f"the state of {prefix[:-1]!r}" if prefix else "the state_dict"
        )
    except ValueError as error:
        raise ValueError(
            f"{error}. If the checkpoint was averaged or cast, copy the entries that start with "
            f"{prefix!r} from one that was not: an imputer has no weights, and needs them exactly"
        ) from error


def assemble(header: dict[str, Any], tensors: dict[str, Tensor], source: str) -> Model:
    """The model that a header describes, brought up to the present format and checked."""
    _refuse_newer(header["format"], source)
    if header["format"] == 1:
        model = format_2.migrate(
            format_1.as_format_2(tensors, header["options"]), header["options"]
        )
    elif header["format"] == 2:
        model = format_2.migrate(format_2.read(header["model"], tensors), header["options"])
    else:
        model = parts.assemble(header["model"], tensors)
        parts.check(model.encoding)  # before it indexes anything on a GPU
        model = _with_references(model, Reference.unpacked)
    parts.check(model)
    return model


def unpickle(state: Any, options: Options) -> Fitted:
    """From what `pack` gave or, in format 1, from the named tuples that the imputer held."""
    if not isinstance(state, format_1.Record):
        return unpack(state, options, "the pickle")
    (encoding, *rest), columns = state
    return Fitted(of_format_1([*encoding, *rest], options), columns, options)


def of_format_1(tensors: list[Tensor], options: Options) -> Model:
    """The model that an old pickle or program holds, with its tensors by position."""
    header = {"format": 1, "options": dataclasses.asdict(options)}
    return assemble(header, dict(zip(format_1.TENSORS, tensors, strict=True)), "the model")


def own_keys(keys: Collection[str]) -> list[str]:
    """Those of a state_dict's keys that `pack` could have written, in any format."""
    present = (field.name for field in dataclasses.fields(Model))
    roots = {"header", *format_1.TENSORS, *format_2.ROOTS, *present}
    return [key for key in keys if key.partition(".")[0] in roots]


def save(fitted: Fitted, path: str | os.PathLike[str]) -> None:
    with replacing(path, OWNER_ONLY) as file:  # it may hold rows of the table
        torch.save({key: tensor.cpu() for key, tensor in pack(fitted).items()}, file)


def load(path: str | os.PathLike[str], overrides: Mapping[str, Any]) -> Fitted:
    """What the file holds, on the CPU, without running any of it."""
    machine = Options.from_keywords(dict(overrides))
    if fixed := sorted(overrides.keys() - {*RUNTIME, "add_indicator", "skips"}):
        raise TypeError(
            f"{fixed[0]} was fixed at fit; load can set {', '.join(RUNTIME)}, add_indicator, skips"
        )
    with open(path, "rb") as file:
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # the unpickler raises whatever the bytes lead it to
            raise _unreadable(os.fspath(path)) from error
    return unpack(state, machine, os.fspath(path)).replace(**overrides)


def as_tensor(header: dict[str, Any]) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(header), "ascii"), dtype=torch.uint8)


def from_tensor(header: Tensor) -> Any:
    return json.loads(header.cpu().numpy().tobytes())


def _with_references(model: Model, change: Callable[[Reference, Encoding], Reference]) -> Model:
    """The model with the rows of each estimator that holds some changed."""
    stages = list(model.stages)
    for i, stage in enumerate(stages):
        for estimator in stage.estimators:
            if reference := getattr(estimator, "reference", None):
                changed = estimator.replace(reference=change(reference, stage.encoding))
                stages[i] = stages[i].swapping(changed)
    return model.replace(stages=tuple(stages))


def _refuse_newer(number: int, source: str) -> None:
    if number > FORMAT:
        raise ValueError(
            f"{source} has format {number}, and this version of torchimpute reads up to format "
            f"{FORMAT}; upgrade torchimpute"
        )


def _unreadable(source: str) -> ValueError:
    return ValueError(
        f"{source} is not a saved imputer, or is truncated or damaged; use what Imputer.save or "
        "state_dict wrote"
    )


def _checksum(header: dict[str, Any], tensors: dict[str, Tensor]) -> int:
    checksum = zlib.crc32(json.dumps(header).encode())
    for tensor in tensors.values():
        checksum = zlib.crc32(tensor.cpu().flatten().numpy().data, checksum)
    return checksum


def _columns(saved: Any, model: Model) -> tuple[Column, ...] | None:
    if saved is None:
        return None
    columns = tuple(Column(name, role, tuple(kinds), reason) for name, role, kinds, reason in saved)
    if len(used(columns)) != len(model.encoding.first):
        raise ValueError("its names do not match its columns")
    return columns
