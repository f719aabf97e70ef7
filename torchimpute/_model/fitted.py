"""What every front holds: a model, with the columns and options that it was fitted with."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from .. import _kernels, _notices
from .._core.backend import Backend
from .._core.batch import Batch
from .._core.chained.equations import Equations
from .._core.columnwise import any_in_row, positions
from .._core.constants import MOST_LEARNT
from .._core.encodings.encoding import TooManyCategories
from .._core.encodings.outliers import tighter
from .._core.runner import Runner
from .._core.stage import Stage
from .._options import Options, listed
from .._runtime import progress
from .._runtime.devices import available, is_at_hand
from .._tables import reading
from .._tables.arrays import refuse_infinity
from .._tables.columns import Column, Label, used
from .._tables.embedding import Encoder
from .._tables.frames import Frame
from .._tables.series import step_of
from . import findings, gradients, inspection, predict
from .chained import Lesson
from .findings import Finding
from .fit import fit
from .model import Model
from .sample import sample
from .small_groups import withhold
from .thinning import learnt_rows

CLOCKS = {"order": "the order of the rows", "dates": "dates", "numbers": "numbers"}
LONG_CELLS = 2**16  # fewer are filled before their progress would be shown
FIT_PASSES = 4  # a fit costs about as much as this many fills
QUIET = nullcontext()


class Fitted:
    def __init__(
        self,
        model: Model,
        columns: tuple[Column, ...] | None,
        options: Options,
        file_flags: dict[str, Any] | None = None,
        lesson: Lesson | None = None,
    ) -> None:
        self.model, self.options, self._lesson = model, options, lesson
        self.columns = columns  # None unless the table was a data frame
        self.file_flags = file_flags or {}  # how the command line read the table, for later files
        self.donors = len(model.reference.donors) if model.reference else 0
        waits = bool(self.donors or model.clock)  # for a GPU in any case, so a check costs little
        self.read = reading.Reader(
            columns, self.width, options, model.clock, model.padded_by, waits
        )
        if (markers := self.read.numeric_markers) is not None:  # so that no call copies them
            self.read.numeric_markers = markers.to(model.device)
        self._device = model.device
        self._copies = {model.device: model}
        self._usual: dict[torch.dtype, np.ndarray] = {}  # see `_is_usual`

    def replace(self, model: Model | None = None, **options: Any) -> "Fitted":
        changed = dataclasses.replace(self.options, **options)
        return Fitted(model or self.model, self.columns, changed, self.file_flags, self._lesson)

    @property
    def width(self) -> int:
        return self.model.encoding.first.shape[0]

    @property
    def names(self) -> Sequence[Label]:
        """Of the columns that are used; an array's are their positions."""
        return [column.name for column in used(self.columns)] if self.columns else range(self.width)

    @cached_property
    def encoder(self) -> Encoder:
        summary, columns = self.model.summary, used(self.columns or ())
        assert summary is not None
        with torch.inference_mode(False):
            levels = dict(zip(summary.categorical, summary.levels, strict=True))
            for j, column in enumerate(columns):
                if column.role == "category" and (column.categories or j not in levels):
                    levels[j] = torch.arange(len(column.categories)).to(summary.mean)
            return Encoder(summary.mean, summary.deviation, dict(sorted(levels.items())))

    @cached_property
    @torch.inference_mode(False)  # they outlive the call
    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def equations(self) -> Equations | None:
        """Those of `draw`. Only the first draw or save pays for learning them."""
        if self._lesson is None:
            return self.model.equations
        return self._lesson.learn(self.runners(self._lesson.table.to(self._device))[0])

    def for_writing(self, rows: Frame, place: str) -> Frame:
        """The frame, with what its fills keep to in "frames" or in "files"."""
        if self.model.stages[-1].rules.relations:
            rows = rows._replace(steps=rows.x.new_tensor(list(map(step_of, rows.series))))
        if self.model.side is None:
            return rows
        said = rows.x if rows.limits is None else rows.x.fmin(rows.limits)  # "<0.3" is a reading
        left = said.isnan().all(1) if place in self.model.leaves_empty_rows else None
        return rows._replace(settings=self.read.settings, left=left)

    def skipped(self, batch: Batch, filled: Tensor | None = None) -> Tensor | None:
        """True at the gaps that are left since they do not apply; None if none can be."""
        skips = self.model.stages[-1].near(batch.x).rules.skips
        leaves = batch.leaves_skips(self.options.skips)
        return skips.at_all(batch.x.detach(), filled) if skips and leaves else None

    def complete(self, batch: Batch, seed: Tensor | None = None) -> Tensor:
        """The rows filled or, by a `seed`, drawn. Autograd follows the fill."""
        runners = self.runners(batch)
        with self._progress("filling", batch.x):
            drawn = None if seed is None else sample(batch, runners, 1, seed)[0]
            return gradients.complete(batch, runners, drawn)

    def explain(self, batch: Batch) -> predict.Explained:
        runners = self.runners(batch)
        with self._progress("filling", batch.x):
            return predict.explain(batch, runners)

    def draw(
        self, batch: Batch, n: int, generator: torch.Generator | None, start: int = 0
    ) -> Tensor:
        """n completions of the rows; (n, rows, columns).

        They may begin at row `start` of a table whose other parts get a generator in this state.
        """
        device = generator.device if generator else torch.device("cpu")  # whose global one it is
        seed = torch.randint(2**62, (), generator=generator, device=device)
        runners = self.runners(batch)
        with self._progress("drawing", batch.x, n):
            return sample(batch, runners, n, seed, start, self.equations)

    def _progress(self, task: str, x: Tensor, copies: int = 1) -> AbstractContextManager[None]:
        """It counts rows where each is passed over once, and counting them makes no GPU wait."""
        if copies * x.numel() < LONG_CELLS or not progress.is_wanted(self.options.progress):
            return QUIET
        counted = x.is_cpu and copies == len(self.model.stages) == 1
        return progress.shown(task, int(any_in_row(x.isnan()).sum()) if counted else 0)

    def runners(self, batch: Batch) -> list[Runner]:
        """Check the batch, and choose the device and the back end for each stage to fill it."""
        x, keys, clock = batch.x, batch.keys, self.model.clock
        undated = keys is None or (keys.stamp is not None and keys.stamp.isnan().all())
        if keys and clock and keys.clock.kind != clock.kind and not undated:
            raise ValueError(
                f"the time of x is {CLOCKS[keys.clock.kind]}, and the imputer was fitted on "
                f"{CLOCKS[clock.kind]}; give the time in the same way"
            )
        device = x.device if (x.is_cuda or x.is_meta) and not self.options.device else self._device
        if device not in self._copies:
            with torch.inference_mode(False):
                self._copies[device] = self.model.to(device)
        stages = self._copies[device].stages
        if self.read.checks(x) and not self._is_usual(x):
            self._check_values(x, stages[0])
        backend = _kernels.choose(
            self.options, device, self.donors and _pairs(x, self.donors), x.numel()
        )
        if x.is_cpu and not is_at_hand(x):  # a stand-in has no memory for a kernel to read
            backend = Backend()
        return [Runner(stage, self.options, backend) for stage in stages]

    def _is_usual(self, x: Tensor) -> bool:
        """True if `_check_values` would find nothing. NumPy takes far less time to begin."""
        if type(x) is not Tensor or not x.is_cpu or x.dtype is torch.bfloat16:
            return False
        if (limits := self._usual.get(x.dtype)) is None:
            encoding = self.model.stages[0].encoding
            bounds, codes = encoding.outlier_bounds, encoding.codes
            bounds = bounds if codes is None else tighter(bounds, codes)
            limits = self._usual[x.dtype] = bounds.to("cpu", x.dtype).numpy()
        cells = x.numpy(force=True)
        return not (np.count_nonzero(cells <= limits[0]) or np.count_nonzero(cells >= limits[1]))

    def _check_values(self, x: Tensor, stage: Stage) -> None:
        """Refuse infinities, and warn of outliers that `fit` has not. It waits for the GPU once."""
        odd = ~(stage.near(x).encoding.inliers(x) | x.isnan()) | x.isinf()
        if odd.any():
            refuse_infinity(x)
            if columns := [j for j in positions(odd.any(0)) if j not in self.model.outlying]:
                _notices.warn([findings.FarReadings(columns)], self.names, {})

    def to(self, device: torch.device) -> "Fitted":
        """The model on `device`. A GPU's search is prepared now, so that no batch pays for it."""
        moved = self if device == self.model.device else self.replace(self.model.to(device))
        if device.type == "cuda":
            backend = _kernels.choose(self.options, device)
            for estimator in moved.model.stages[-1].estimators:
                estimator.warm_up(backend)
        return moved


@torch.inference_mode(False)  # its tensors could never take part in a backward pass
@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def learn(
    table: reading.Prepared, options: Options, home: torch.device, lasting: bool = True
) -> tuple[Fitted, Iterator[Finding]]:
    """Fit on the options' device, else on the table's GPU, else on `home`."""
    x, numbers = table.x, table.numbers
    in_isolation = table.keys is None and table.censored is None
    if len(x) > 1.25 * MOST_LEARNT and in_isolation and not options.needs_every_row:
        rows = learnt_rows(x, table.categorical)
        x, numbers = x[rows], rows if numbers is None else numbers[rows.cpu()]
    x = x.to(available(options.device) or (x.device if x.is_cuda else home))
    backend = _kernels.choose(options, x.device, _pairs(x, len(x)), FIT_PASSES * x.numel())
    batch = Batch(x, table.keys, table.censored.cells if table.censored else None)
    batch = batch._replace(skips=table.whole.asked.skips)
    withheld = findings.Withheld([], [])
    if options.keep_rows is False:
        ordered = dict(listed(table.options.ordinal))
        batch, withheld = withhold(batch, table.categorical, ordered, table.censored)
    try:
        with (
            progress.shown("fitting") if progress.is_wanted(options.progress) else QUIET,
            predict.sparing_torch(batch, backend, censored=table.censored is not None),
        ):
            model, noticed, lesson = fit(
                batch, table.categorical, table.censored, table.options, backend,
                lasting=lasting, numbers=numbers, n_rows=table.n_rows,
            )  # fmt: skip
    except TooManyCategories as error:
        column = table.names[int(error.column)]
        raise TooManyCategories(cast(int | str, column), error.count) from None
    if len(x) < len(table.x):
        noticed = (_with_all_gaps(each, table.x) for each in noticed)
    hints: list[Finding] = [findings.UnusedContext(*table.unused)] if any(table.unused) else []
    if withheld.partly or withheld.wholly:  # it says what there is to say of scarce columns
        others = (each for each in noticed if not isinstance(each, findings.ScarceColumns))
        noticed = itertools.chain([withheld], others)
    model = model.replace(padded_by=table.padded_by)
    return Fitted(model, table.columns, options, lesson=lesson), itertools.chain(
        noticed, hints or inspection.useless_keys(table.keys)
    )


def _with_all_gaps(finding: Finding, x: Tensor) -> Finding:
    """A finding that counts the gaps of the whole table, and not only of the rows learnt from."""
    if not isinstance(finding, findings.Unpredictable):
        return finding
    gaps = sum(int(x[:, j].isnan().sum()) for j in finding.columns)
    return findings.Unpredictable(finding.columns, gaps)


def _pairs(x: Tensor, donors: int) -> int:
    """The size of a search: x's incomplete rows, judged by a sample, times the donors."""
    step = len(x) // 1024
    return donors * (step * int(x[::step].isnan().any(1).sum()) if step > 1 else len(x))
