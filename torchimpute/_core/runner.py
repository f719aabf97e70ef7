"""Run a stage over a batch of any size, inside the memory limit.

A batch is cut into windows, and each window into chunks. A window holds all the rows that its own
rows depend on, and the estimators with a reach see it whole. Without those it is one window.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._options import Options
from .._runtime.chunks import Plan, memory_limit, run_chunks
from .._runtime.devices import is_at_hand
from .backend import Backend
from .batch import Batch
from .columnwise import any_in_row
from .estimator import NO_VALUE, Chunk
from .stage import Answer, Stage
from .timeline import spaced, windows

WHOLE_MEMORY = 2**31  # for a batch on a GPU that is filled without a look at its gaps

Results = Iterator[tuple[Tensor, Sequence[Tensor]]]  # row numbers, and tensors for those rows


class Window(NamedTuple):
    batch: Batch
    rows: Tensor | None  # where its rows lie in the whole batch; None if they are all there are
    kept: Tensor | None  # False for the rows that are only there to inform the others

    def place(self, rows: Tensor) -> Tensor:
        return rows if self.rows is None else self.rows[rows.to(self.rows.device)]


class Runner(NamedTuple):
    stage: Stage
    options: Options  # only those of the machine are read, and `skips`
    backend: Backend

    @property
    def device(self) -> torch.device:
        return self.stage.encoding.scale.device

    def over(
        self,
        work: Callable[[Chunk], Sequence[Tensor]],
        batch: Batch,
        detailed: bool = True,
        more_cells: Callable[[int], int] = lambda n_gaps: 0,
    ) -> Results:
        """Run `work` on chunks of the incomplete rows. It may hold `more_cells` for each row."""

        def run(part: Batch, n_gaps: int, memory: int) -> Sequence[Tensor]:
            return work(self.encode(part, n_gaps, memory, detailed))

        def row_bytes(n_gaps: int) -> int:
            return self.row_bytes(n_gaps, _n_draws(batch)) + 8 * more_cells(n_gaps)

        home = batch.x.device
        for window in self.windows(batch):
            ready = window._replace(batch=self.prepare(window.batch, detailed))
            for rows, results in self.chunks(run, ready, row_bytes):
                yield window.place(rows).to(home), [result.to(home) for result in results]
            del ready  # before the next is made

    def windows(self, batch: Batch, cost: int = 1) -> Iterator[Window]:
        """They are on the stage's device, unless the stage needs no other rows than a gap's own."""
        if self.stage.reach is None:
            yield Window(batch, None, None)
        elif len(batch.x):
            assert batch.keys is not None
            batch = batch._replace(keys=(keys := spaced(batch.keys)))
            row_bytes = cost * self.window_bytes(_n_draws(batch))
            size = max(1, memory_limit(self.options, self.device) // 2 // row_bytes)
            if len(batch.x) <= size:
                yield Window(batch.to(self.device), None, None)
                return
            for rows, kept in windows(self.stage.together(keys), self.stage.reach, size):
                part, kept = batch.take(rows).to(self.device), kept.to(self.device)
                yield Window(part._replace(prepared={**part.prepared, "kept": kept}), rows, kept)

    def prepare(self, window: Batch, detailed: bool = True) -> Batch:
        """With what the estimators that have a reach, and the rules, say of each of its rows."""
        if self.stage.reach is None:
            return window
        memory = memory_limit(self.options, self.device) // 2
        chunk = self.encode(window, len(self.stage.encoding.source), memory, detailed)
        found, noise = dict(window.prepared) | self.stage.rules.prepare(window), None
        for estimator in reversed(self.stage.contextual):
            prediction = estimator.predict(chunk)
            own = {f"{estimator.name}.{name}": t for name, t in prediction._asdict().items()}
            if window.draw_seeds is not None and noise is None:
                noise = estimator.noise(chunk, Answer.of(prediction))
                own |= {f"noise.{name}": t for name, t in vars(noise).items()} if noise else {}
            found |= {name: t for name, t in own.items() if isinstance(t, Tensor)}
        if heaps := self.stage.rules.heaps:
            found["rules.off_heap"] = heaps.chances(window, self.estimates_in(found))
        return window._replace(prepared=found)

    def estimates_in(self, prepared: Mapping[str, Tensor]) -> Tensor:
        """For each cell, the estimate of the first estimator with a reach that has a value near."""
        *others, last = (each.name for each in self.stage.contextual)
        z = prepared[f"{last}.estimates"][:, 0]
        for name in reversed(others):
            z = prepared[f"{name}.estimates"][:, 0].where(
                prepared[f"{name}.remoteness"] < NO_VALUE, z
            )
        return self.stage.encoding.decode(z.detach())

    def chunks(
        self,
        work: Callable[[Batch, int, int], Sequence[Tensor]],
        window: Window,
        row_bytes: Callable[[int], int],
    ) -> Results:
        """`work(rows, n_gaps, memory)` for the window's incomplete rows, numbered as in it."""
        batch = window.batch
        tensors = {name: own.to(batch.x.device) for name, own in batch.tensors().items()}

        def run(*arguments: Tensor) -> Sequence[Tensor]:
            *parts, n_gaps, memory = arguments
            part = batch.of_tensors(dict(zip(tensors, parts, strict=True)))
            return work(part, n_gaps, memory)  # type: ignore[arg-type]

        width = len(self.stage.encoding.source)
        if window.kept is None and self._takes_whole(batch.x, row_bytes(width)):
            rows = torch.arange(len(batch.x), device=batch.x.device)
            return iter([(rows, run(*tensors.values(), width, 0))])  # type: ignore[arg-type]
        plan = batch.plan or self.plan(batch.x, window.kept)
        share = 1 if self.stage.reach is None else 2  # the window has half of the memory
        return run_chunks(
            run, list(tensors.values()), plan, row_bytes, self.options, self.device, share
        )

    def _takes_whole(self, x: Tensor, row_bytes: int) -> bool:
        """Whether to treat every cell as a possible gap, and so not wait to count the gaps.

        The steps then depend on nothing but x's shape, and can be captured in a CUDA graph.
        """
        if self.stage.reference or not len(x) or is_at_hand(x):
            return False
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return True
        fits = len(x) * row_bytes <= (self.options.memory_limit or WHOLE_MEMORY)
        return fits and x.device == self.device

    def plan(self, x: Tensor, kept: Tensor | None = None) -> Plan:
        """Count the gaps where x is, a block at a time, so that no row travels for that."""
        stage = self.stage.near(x)
        encoding, rules = stage.encoding, stage.rules

        def count(x: Tensor) -> Tensor:
            gaps = (~encoding.observed(x)).sum(1, dtype=torch.int32).clamp_min(1)
            return gaps * any_in_row(rules.to_fill(x))

        block = max(1, (self.options.memory_limit or 2**30) // 64 // len(encoding.source))
        gaps = torch.cat([count(part) for part in x.detach().split(block)])
        return Plan.of(gaps if kept is None else gaps * kept)

    def encode(self, batch: Batch, n_gaps: int, memory: int, detailed: bool = True) -> Chunk:
        encoding = self.stage.encoding
        z, observed = encoding.encode(batch.x)
        return Chunk(batch, z, observed, encoding, n_gaps, memory, self.backend, detailed)

    def row_bytes(self, n_gaps: int, n_draws: int = 0) -> int:
        """An upper bound on the working memory of one row of a chunk, apart from a search."""
        stage, width = self.stage, len(self.stage.encoding.source)
        own = sum(each.cells(n_gaps, n_draws, self.backend) for each in stage.row_wise)
        own += 16 * stage.matches.slots.numel() if stage.matches else 0
        own += stage.rules.relations.cells * max(1, n_draws) if stage.rules.relations else 0
        return 8 * (own + 8 * width * max(4, sum(each.n_estimates for each in stage.estimators)))

    def window_bytes(self, n_draws: int) -> int:
        """Likewise for one row of a window."""
        width = len(self.stage.encoding.source)
        cells = sum(each.cells(width, n_draws, self.backend) for each in self.stage.contextual)
        return 8 * (cells + 8 * width + 16)


def _n_draws(batch: Batch) -> int:
    return 0 if batch.draw_seeds is None else len(batch.draw_seeds)
