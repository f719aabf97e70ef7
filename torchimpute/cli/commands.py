"""`fill`, `fit` and `evaluate`."""

import io
import json
import os
import secrets
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import torch

from .._atomic import naming_failures
from .._extras import require
from .._model import saving
from ..evaluation import KINDS, run_holdout
from . import folders, learning, output, summary
from .filling import BatchFiller, Tally, stacks
from .formats import format_of, open_source, suffix_of
from .formats.compression import CODECS, compressing
from .formats.parquet import ParquetData
from .formats.typed import TooNarrow
from .matching import FileModel, censored_sides, key_reader
from .source import Source, bar, naming_errors, resolve

PICTURES = ("png", "svg", "pdf")


def run(flags: Namespace) -> None:
    learning.check_options(flags)
    command = {"fill": _fill, "fit": _fit, "evaluate": _evaluate}[flags.command]
    if command is not _fill:
        folders.refuse_torchrun()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        with open_source(flags.input, flags) as source:
            lines = command(source, flags)
    if lines is not None:  # of several ranks, only the first has a summary
        source.notes += [str(warning.message) for warning in caught]
        summary.say(lines, source, fitted_earlier=bool(vars(flags).get("model")))


def _fill(source: Source, flags: Namespace) -> list[str] | None:
    if flags.draws == 0 or (flags.seed is not None and not flags.draws):
        raise ValueError("--seed goes with --draws N, and N is at least 1")
    kind = format_of(flags.output, source)
    resolve(flags.only, source.names, "--only")
    copied = kind is type(source) and not stacks(flags)  # rather than written anew
    _check_output(source, flags, copied)
    in_parts = copied and not flags.draws and Path(flags.output).suffix.lower() not in CODECS
    if isinstance(source, ParquetData) and in_parts and folders.has_ranks(source, flags.output):
        tally = folders.fill_on_ranks(source, flags, partial(_filler, source, flags))
    elif isinstance(source, ParquetData) and in_parts and source.path.is_dir():
        folders.check_folder(flags.output)
        tally = _fit_and_write(source, flags, partial(folders.fill_alone, source, flags))
    else:
        tally = _fill_file(source, flags, None if copied and not source.path.is_dir() else kind)
    return summary.filled(tally, source.names) if tally else None


def _check_output(source: Source, flags: Namespace, copied: bool) -> None:
    output.check_writable(flags.output)
    source.in_place = output.overwrites(flags.output, flags.input)
    if source.in_place:  # a link with another suffix would change the file's format or compression
        same_suffix = Path(flags.output).suffix == Path(flags.output).resolve().suffix
        output.check_in_place(flags.output, copied and same_suffix)
    tables = [name for name in (flags.input, flags.reference) if name]
    others = [
        name for name in tables if not (source.in_place and output.overwrites(flags.output, name))
    ]
    output.protect(flags.output, flags.model, *others)


def _fill_file(source: Source, flags: Namespace, kind: type[Source] | None) -> Tally:
    """Write one file: a new one of this `kind`, or else a copy of the input."""
    folders.refuse_torchrun()
    output.check_file(flags.output)
    readers = output.readers_of(flags.output, flags.input, flags.reference)
    suffix, failure = suffix_of(flags.output), f"cannot write {flags.output}"
    if kind:  # write no rows, to fail before the fit on a missing extra, a name or a type
        blank = pa.schema((name, pa.float64()) for name in source.names)
        with naming_errors(failure):
            tables = iter([getattr(source, "schema", blank).empty_table()])
            kind.write(tables, io.BytesIO(), suffix, source)
    if flags.draws:
        flags.seed = secrets.randbelow(10**9) if flags.seed is None else flags.seed
        what = f"stacks {flags.draws:,} such draws" if stacks(flags) else "is one random draw"
        source.notes.append(f"The output {what} (--seed {flags.seed}).")

    def write(filler: BatchFiller) -> None:
        with (
            output.new_file(flags.output, readers) as plain,
            compressing(plain, flags.output) as file,
        ):
            if not kind:
                source.rewrite(file, filler, suffix)
            elif not source.rows:
                raise ValueError(f"{failure}: there are no rows")
            else:
                source.check_conversion(kind, filler.wanted)
                with naming_errors(failure):
                    kind.write(_completions(source, flags, filler), file, suffix, source)

    return _fit_and_write(source, flags, write)


def _fit_and_write(source: Source, flags: Namespace, write: Callable[[BatchFiller], None]) -> Tally:
    """A file states its types first, so it is written again if a fill needs a wider one."""
    model = learning.model_for(source, flags)
    while True:
        try:
            with _filler(source, flags, model) as filler:
                write(filler)
            return filler.tally
        except TooNarrow:
            if output.is_streamed(flags.output):
                raise


def _completions(source: Source, flags: Namespace, filler: BatchFiller) -> Iterator[pa.Table]:
    """The filled table, or one draw after another."""
    for draw in range(1, flags.draws + 1) if flags.draws else [0]:
        filler.begin(draw)
        yield from source.filled(filler)


def _fit(source: Source, flags: Namespace) -> list[str]:
    if flags.output == "-":
        raise ValueError("a model is written to a file; name one with -o")
    output.check_writable(flags.output)
    output.protect(flags.output, flags.input)
    output.check_file(flags.output, is_model=True)
    model = learning.new_model(source, flags)
    model.fitted.file_flags = source.flags_to_save()
    saving.save(model.fitted, flags.output)
    return summary.fitted(source.rows, model.columns)


def _evaluate(source: Source, flags: Namespace) -> list[str]:
    if flags.plot:
        kind = Path(flags.plot).suffix.lower().removeprefix(".")
        if kind not in PICTURES:
            raise ValueError(f"cannot draw {flags.plot}; end its name in .png, .svg or .pdf")
        require("matplotlib", "plot")
        output.check_writable(flags.plot)
        output.protect(flags.plot, flags.input, None if flags.gaps in KINDS else flags.gaps)
        output.check_file(flags.plot)
    given = learning.training_data(source, flags)
    found, noticed = run_holdout(
        given.table, _gaps(source, given.names, flags), flags.hide, flags.seed
    )
    if flags.plot:
        with output.new_file(flags.plot, output.readers_of(flags.plot, flags.input)) as file:
            found.plot().savefig(file, format=kind)
    result = {"rows": found.rows, "scores": found.scores, "passed": source.alone}
    result |= {"overall": found.overall, "gaps": found.gaps, "caveat": found.caveat}
    with naming_failures("standard output"):
        print(json.dumps(result, indent=1) if flags.json else found, flush=True)
    source.notes += summary.findings(noticed, given.table.names)
    return []


def _gaps(source: Source, names: list[str], flags: Namespace) -> Any:
    """A kind of gap, or the mask in a file, for the columns with these names."""
    if flags.gaps in KINDS or not os.path.isfile(flags.gaps):
        return flags.gaps
    if flags.gaps.lower().endswith(".npy"):
        cells = np.load(flags.gaps)
        every = source.names
    else:
        parquet = flags.gaps.lower().endswith(".parquet")
        table = pq.read_table(flags.gaps) if parquet else pyarrow.csv.read_csv(flags.gaps)
        cells, every = np.column_stack(table.columns), table.column_names
    if (
        cells.shape[1:] != (len(every),)
        or set(names) - set(every)
        or not ((cells == 0) | (cells == 1)).all()
    ):
        raise ValueError(
            f"{flags.gaps} is not a mask for {source.label}; give it the same columns, with true "
            "or 1 at the cells to hide and false or 0 elsewhere"
        )
    return cells[:, [every.index(name) for name in names]].astype(bool)


@contextmanager
def _filler(
    source: Source, flags: Namespace, model: FileModel, rows: int | None = None
) -> Iterator[BatchFiller]:
    """A filler of so many of the file's rows, by default all, with its progress bar."""
    wanted = set(resolve(flags.only, source.names, "--only") or source.names)
    if isinstance(source, ParquetData):
        wanted -= set(source.partitions)
    source.censored = censored_sides(model)
    for name, markers in model.fitted.read.markers_of(model.columns).items():
        source.mark(str(name), markers)
    columns = source.match(model.columns)
    rows = source.rows * (flags.draws or 1) if rows is None else rows
    device = learning.device_for(flags, rows * len(columns))
    fitted = model.fitted.replace(device=device).to(torch.device(device))
    keys = key_reader(model, source)
    filler = BatchFiller(fitted, columns, wanted, flags, partial(source.values, columns), keys)
    if taken := [name for name in filler.added if name in source.names]:
        raise ValueError(f"{source.label} has a column {taken[0]!r} already; rename it")
    if model.fitted.options.in_context and torch.distributed.is_initialized():
        raise ValueError("--time and --group need the rows in order; run this without torchrun")
    source.alone |= {name: summary.EVIDENCE_ONLY for name in filler.names if name not in wanted}
    with bar(flags, "filling", rows) as filler.progress:
        yield filler
