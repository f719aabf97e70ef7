"""`fill`, `fit` and `evaluate`."""

import json
import os
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq

from .._extras import require
from .._model import saving
from .._options import Options
from ..evaluation import KINDS, run_trial
from . import folders, learning, summary
from .convert import converting, is_conversion
from .filling import BatchFiller
from .formats import PACKED, open_source
from .formats.parquet import ParquetData
from .learning import Model
from .output import check_writable, new_file
from .source import Source, bar, resolve

PICTURES = ("png", "svg", "pdf")


class Outcome(NamedTuple):
    lines: list[str]
    alone: dict[str, str]
    notes: list[str]


def run(flags: Namespace) -> None:
    Options(**learning.options_of(flags))  # a wrong value is refused before any reading
    command = {"fill": _fill, "fit": _fit, "evaluate": _evaluate}[flags.command]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        with open_source(flags.input, flags) as source:
            spreads = command is _fill and source.kind == "Parquet"
            if folders.under_torchrun() and os.environ["WORLD_SIZE"] != "1" and not spreads:
                raise ValueError("only `fill` of Parquet runs on ranks; run this without torchrun")
            outcome = command(source, flags)
    if outcome:
        notes = [*source.notes, *outcome.notes, *(str(warning.message) for warning in caught)]
        summary.say(outcome.lines, outcome.alone, notes)


def _fill(source: Source, flags: Namespace) -> Outcome | None:
    if flags.output.lower().endswith(PACKED):
        raise ValueError(
            f"cannot write {flags.output}; use CSV, TSV, Parquet, .npy, or - and a pipe"
        )
    check_writable(flags.output)
    _protect(flags.output, flags.model)
    if flags.reference != flags.input:
        _protect(flags.output, flags.reference)
    resolve(flags.only, source.names, "--only")
    if is_conversion(source, flags.output):
        if folders.under_torchrun():
            raise ValueError(f"ranks write a folder of Parquet files, not {flags.output}; name one")
        with converting(source, flags) as scratch:
            return _fill(source, scratch)
    filler_for = partial(_filler, source, flags)
    if isinstance(source, ParquetData) and folders.under_torchrun():
        if not (done := folders.fill_on_ranks(source, flags, filler_for)):
            return None
        model, tally = done
    elif isinstance(source, ParquetData) and source.path.is_dir():
        folders.check_folder(source, flags.output)
        model = learning.model_for(source, flags)
        with filler_for(model, source.rows) as filler:
            folders.fill_alone(source, filler, flags)
        tally = filler.tally
    else:
        _refuse_folder(flags.output)
        model = learning.model_for(source, flags)
        with filler_for(model, None) as filler, new_file(flags.output) as file:
            source.rewrite(file, filler)
        tally = filler.tally
    return Outcome(summary.filled(tally, model.columns), model.alone, model.notes)


def _fit(source: Source, flags: Namespace) -> Outcome:
    if flags.output == "-":
        raise ValueError("a model is written to a file; name one with -o")
    _refuse_folder(flags.output)
    check_writable(flags.output)
    _protect(flags.output, flags.input)
    model = learning.new_model(source, flags)
    saving.save(model.fitted, flags.output)
    return Outcome(summary.fitted(source.rows, model.columns), model.alone, model.notes)


def _evaluate(source: Source, flags: Namespace) -> Outcome:
    if flags.plot:
        kind = Path(flags.plot).suffix.lower().removeprefix(".")
        if kind not in PICTURES:
            raise ValueError(f"cannot draw {flags.plot}; end its name in .png, .svg or .pdf")
        require("matplotlib", "plot")
        check_writable(flags.plot)
    given = learning.training_data(source, flags)
    found, noticed = run_trial(
        given.table, _gaps(source, given.names, flags), flags.hide, flags.seed
    )
    if flags.plot:
        with new_file(flags.plot) as file:
            found.plot().savefig(file, format=kind)
    report = {"rows": found.rows, "scores": found.scores, "passed": given.alone}
    report |= {"overall": found.overall, "gaps": found.gaps, "caveat": found.caveat}
    print(json.dumps(report, indent=1) if flags.json else found, flush=True)
    return Outcome([], given.alone, given.notes + given.describe(noticed))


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
    source: Source, flags: Namespace, model: Model, rows: int | None
) -> Iterator[BatchFiller]:
    wanted = set(resolve(flags.only, source.names, "--only") or source.names)
    if isinstance(source, ParquetData):
        wanted -= set(source.partitions)
    source.censored = learning.censored_names(model)
    filler = BatchFiller(model.fitted, source.match(model.columns), wanted, flags.std)
    if taken := [name for name in filler.added if name in source.names]:
        raise ValueError(f"{source.label} has a column {taken[0]!r} already; rename it")
    if model.fitted.options.in_context:
        if folders.under_torchrun():
            raise ValueError("--time and --group need the rows in order; run this without torchrun")
        filler.read_ahead(source, learning.key_names(model, source))
    reason = "used, but not filled"
    model.alone.update((name, reason) for name in filler.names if name not in wanted)
    with bar(flags, "filling", source.rows if rows is None else rows) as filler.progress:
        yield filler


def _protect(output: str, other: str | None) -> None:
    if (
        other
        and os.path.exists(output)
        and os.path.exists(other)
        and os.path.samefile(output, other)
    ):
        raise ValueError(f"writing {output} would destroy {other}; name another output")


def _refuse_folder(output: str) -> None:
    if output != "-" and (os.path.isdir(output) or output.endswith(os.sep)):
        raise ValueError(f"{output} is a folder; name a file")
