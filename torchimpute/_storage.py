"""A fitted imputer as named tensors, which serve as its state_dict and as its file."""

import dataclasses
import json
import os
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ._atomic import replacing
from ._columns import Column, used
from ._core.consistency import check
from ._core.reference import NAMES, Reference
from ._fitted import Fitted
from ._options import Options

FORMAT = 1
KEYS = ("header", *NAMES)
RUNTIME = ("backend", "device", "memory_limit", "progress")  # the machine's options: never saved


def pack(fitted: Fitted, options: Options) -> dict[str, Tensor]:
    """The reference's tensors, and a header of JSON bytes with everything else."""
    tensors = {name: tensor.contiguous() for name, tensor in fitted.reference.tensors().items()}
    saved = {k: v for k, v in dataclasses.asdict(options).items() if k not in RUNTIME}
    header = {"format": FORMAT, "options": saved, "columns": fitted.columns}
    text = json.dumps(header | {"checksum": _checksum(header, tensors)})
    return {"header": torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8), **tensors}


def unpack(state: Any, current: Options, source: str) -> tuple[Fitted, Options]:
    """The inverse of `pack`. The runtime options stay as they are in `current`."""
    try:
        header = json.loads(state["header"].cpu().numpy().tobytes())
        newer = header["format"] > FORMAT
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise _unreadable(source) from error
    if newer:
        raise ValueError(
            f"{source} has format {header['format']}, and this version of torchimpute reads up to "
            f"format {FORMAT}; upgrade torchimpute"
        )
    try:
        tensors = {name: state[name].detach().contiguous().clone() for name in NAMES}
        if header.pop("checksum") != _checksum(header, tensors):
            raise ValueError("its contents do not match their checksum")
        runtime = {name: getattr(current, name) for name in RUNTIME}
        options = Options(**header["options"], **runtime)
        reference = Reference.from_tensors(list(tensors.values()))
        check(reference, options)
        return Fitted(reference, _columns(header["columns"], reference)), options
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"{source} is damaged or was changed after saving ({cause}); use another copy, or fit "
            "again"
        ) from error


def write(state: Mapping[str, Tensor], path: str | os.PathLike[str]) -> None:
    with replacing(path) as file:
        torch.save({name: tensor.cpu() for name, tensor in state.items()}, file)


def read(path: str | os.PathLike[str]) -> Any:
    """What the file holds, without running any of it."""
    with open(path, "rb") as file:
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # the unpickler raises whatever the bytes lead it to
            raise _unreadable(os.fspath(path)) from error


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


def _columns(saved: Any, reference: Reference) -> tuple[Column, ...] | None:
    if saved is None:
        return None
    columns = tuple(Column(name, role, tuple(kinds), reason) for name, role, kinds, reason in saved)
    if len(used(columns)) != Fitted(reference, None).width:
        raise ValueError("its names do not match its columns")
    return columns
