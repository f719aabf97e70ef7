"""Fill a Parquet data set into a folder of parts, in one process or on torchrun's ranks."""

import hashlib
import json
import os
import shutil
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from .. import __version__
from .._atomic import DRAFT_PREFIX, Readers, drafting, replacing
from .._model import saving
from .._options import RUNTIME, Options
from .errors import FAILURES, one_line
from .filling import BatchFiller, Tally
from .formats.parquet import ParquetData, stamp_of
from .formats.typed import FilePart
from .learning import fill_options, model_for
from .matching import FileModel
from .output import readers_of

DONE = "_SUCCESS"
LITTER = (".DS_Store", "._*", ".*.crc", "Thumbs.db", "desktop.ini")  # left by file browsers
TIMEOUT = timedelta(days=7)  # for the slowest rank; torchrun itself notices a dead one
UNSTAMPED = ("input", "output", "model", "reference", "options", "progress")  # flags
T = TypeVar("T")


def has_ranks(source: ParquetData, output: str) -> bool:
    """Whether this process is a rank. A scheduler's variables count only for a folder of parts."""
    folder = dist.is_torchelastic_launched() or source.path.is_dir() or not Path(output).suffix
    return folder and {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()


def refuse_torchrun() -> None:
    """Where the output is one file, every rank would write it."""
    if dist.is_torchelastic_launched() and os.environ.get("WORLD_SIZE") != "1":
        raise ValueError(
            "ranks only fill Parquet into a folder, and without --time, --group or --draws; run "
            "this without torchrun"
        )


def check_folder(output: str) -> None:
    """Refuse a folder that holds anything but an earlier output."""
    folder = Path(output).resolve()
    if output == "-" or (folder.exists() and not folder.is_dir()):
        raise ValueError(f"the output is a folder of parts, and {output} is not a folder; name one")
    for path in _files(folder):
        if path.name != DONE and stamp_of(path) is None:
            raise ValueError(
                f"{output} holds {path.relative_to(folder)}, which torchimpute did not write; name "
                "a new or empty folder"
            )


def fill_alone(source: ParquetData, flags: Namespace, filler: BatchFiller) -> None:
    """The whole folder appears at once, in place of an earlier output."""
    stamp = _stamp(flags, [_digest(part.path) for part in source.parts], source.parts)
    readers = readers_of(flags.output, flags.input, flags.reference)
    with drafting(flags.output, readers) as folder:
        for part in source.parts:
            _write(source, part, folder, filler, stamp, readers)
        (folder / DONE).touch()


def fill_on_ranks(
    source: ParquetData, flags: Namespace, filler_for: Callable[[FileModel, int], Any]
) -> Tally | None:
    """Rank 0 fits, and every rank writes its share of the parts that are missing.

    `filler_for(model, rows)` is a context that gives a filler. Rank 0 returns what was done.
    """
    folder, readers = Path(flags.output), readers_of(flags.output, flags.input, flags.reference)
    parts = source.parts if source.path.is_dir() else source.row_groups()
    with _group(flags) as (rank, size):
        files = [part.path for part in source.parts]
        hashed = _together(lambda: {path: _digest(path) for path in files[rank::size]})
        digests = {path: digest for share in _gather(hashed) for path, digest in share.items()}

        def prepare() -> tuple[Any, ...]:
            stamp = _stamp(flags, [digests[path] for path in files], source.parts)
            missing = _missing(parts, folder, stamp)
            fitted, columns = model_for(source, flags)
            _open_folder(folder, readers)
            state = {name: tensor.cpu() for name, tensor in saving.pack(fitted).items()}
            return stamp, missing, state, columns

        prepared = [_together(prepare if rank == 0 else tuple)]
        dist.broadcast_object_list(prepared)
        stamp, missing, state, columns = prepared[0]
        own = _distribute(missing, size)[rank]

        def work() -> tuple[Tally, dict[str, set[str]]]:
            fitted = saving.unpack(state, Options(**fill_options(flags)), "rank 0's model")
            with filler_for(FileModel(fitted, columns), sum(part.rows for part in own)) as filler:
                for part in own:
                    _write(source, part, folder, filler, stamp, readers)
            return filler.tally, source.marked

        tallies, marked = zip(*_gather(_together(work)), strict=True)
    if rank:
        return None
    (folder / DONE).touch()
    source.marked.update({n: set().union(*(own[n] for own in marked)) for n in source.names})
    kept = len(parts) - len(missing)
    source.notes.append(f"Parts written: {len(missing):,}, done before: {kept:,}, ranks: {size}.")
    return sum(tallies, Tally())


@contextmanager
def _group(flags: Namespace) -> Iterator[tuple[int, int]]:
    """Join the ranks. They exchange only the model and counts, so gloo serves GPUs too."""
    dist.init_process_group("gloo", timeout=TIMEOUT)
    flags.progress = flags.options["progress"] = flags.progress and dist.get_rank() == 0
    try:
        yield dist.get_rank(), dist.get_world_size()
    finally:
        dist.destroy_process_group()


def _together(step: Callable[[], T]) -> T:
    """This rank's result of a step. If one rank fails, they all do, with its message."""
    try:
        result, failure = step(), ""
    except FAILURES as error:
        failure = one_line(error)
    if first := next(filter(None, _gather(failure)), None):
        raise RuntimeError(first)
    return result


def _gather(value: T) -> list[T]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _missing(parts: Sequence[FilePart], folder: Path, stamp: str) -> list[FilePart]:
    """The parts that an earlier run of the same job did not finish."""
    check_folder(str(folder))
    names, done = {part.name for part in parts}, set()
    for path in _files(folder):
        name = str(path.relative_to(folder))
        if name != DONE:
            if name not in names or stamp_of(path) != f"{stamp}/{name}":
                raise ValueError(
                    f"{path} was made from another input, model or options; name a new output "
                    "folder, or remove this one"
                )
            done.add(name)
    return [part for part in parts if part.name not in done]


def _open_folder(folder: Path, readers: Readers) -> None:
    """Make the output folder, or remove an earlier run's drafts and _SUCCESS from it."""
    if not folder.exists():
        with drafting(folder, readers) as draft:
            draft.mkdir()
    readers.restrict(folder)
    (folder / DONE).unlink(missing_ok=True)
    for draft in list(folder.rglob(f"{DRAFT_PREFIX}*")):
        shutil.rmtree(draft)


def _distribute(parts: Sequence[FilePart], size: int) -> list[list[FilePart]]:
    """The largest parts first, each to the rank with the fewest rows so far."""
    shares: list[list[FilePart]] = [[] for _ in range(size)]
    loads = [0] * size
    for part in sorted(parts, key=lambda part: -part.rows):
        rank = loads.index(min(loads))
        shares[rank].append(part)
        loads[rank] += part.rows
    return shares


def _write(
    source: ParquetData,
    part: FilePart,
    folder: Path,
    filler: BatchFiller,
    stamp: str,
    readers: Readers,
) -> None:
    path = folder / part.name
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, readers) as file:
        source.rewrite_part(part, file, filler, f"{stamp}/{part.name}")


def _stamp(flags: Namespace, digests: list[str], parts: Sequence[FilePart]) -> str:
    """A hash of everything that decides the output: the input, the model and the flags."""
    origin = Path(flags.model or flags.reference or os.devnull)
    job = {
        "version": __version__,
        "input": [[part.name, digest] for part, digest in zip(parts, digests, strict=True)],
        "model": [_digest(p) for p in ([origin] if origin.is_file() else _files(origin))],
        "flags": {name: value for name, value in vars(flags).items() if name not in UNSTAMPED},
        "options": {name: value for name, value in flags.options.items() if name not in RUNTIME},
    }
    return hashlib.sha256(json.dumps(job, sort_keys=True, default=sorted).encode()).hexdigest()


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _files(folder: Path) -> list[Path]:
    """Without litter, or the drafts of a run that was killed."""
    files = (path for path in folder.rglob("*") if not path.is_dir())
    return sorted(
        path for path in files if not any(map(path.match, (*LITTER, f"{DRAFT_PREFIX}*/*")))
    )
