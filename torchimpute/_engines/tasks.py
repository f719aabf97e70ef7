"""What a worker does with a batch: a pandas, Polars or Arrow frame in, and the same kind out."""

import dataclasses
import io
from functools import lru_cache
from threading import Lock
from typing import Any, cast

import numpy as np
import torch

from .._core import parts
from .._core.networks import Networks
from .._core.seeded import mix, to_uniform
from .._core.timeline import sort_by
from .._model import saving
from .._model.fitted import Fitted
from .._model.model import Model
from .._options import Options
from .._runtime.devices import available
from .._runtime.threads import limited_to
from .._tables import frames, keys
from .._tables.columns import label
from .._tables.series import like
from .._tables.streams import STRETCHES
from . import schema

ROW, UNIT = "__torchimpute_row", "__torchimpute_unit"


class Task:
    """Its result's types follow from the batch's types alone, so an empty batch tells them."""

    device = "cpu"  # where it runs unless the engine gives it a GPU

    def __call__(self, batch: Any, threads: int = 1, gpu: str | None = None) -> Any:
        with limited_to(threads):
            return self.run(frames.wrap(batch), gpu)

    def run(self, frame: Any, gpu: str | None) -> Any:
        raise NotImplementedError

    def rehearse(self, empty: Any) -> Any:
        """The result for an empty batch, on the driver, where errors and warnings are seen."""
        return self(empty)


class Fill(Task):
    """It travels as the bytes of the saved model, which each process opens once."""

    def __init__(self, fitted: Fitted) -> None:
        file = io.BytesIO()
        # Without the equations of draws, which saving would first have to learn.
        fitted = Fitted(fitted.model.replace(equations=None), fitted.columns, fitted.options)
        torch.save({key: tensor.cpu() for key, tensor in saving.pack(fitted).items()}, file)
        self.saved, self.device = file.getvalue(), str(fitted.model.device)
        self.options = dataclasses.replace(fitted.options, progress=False)

    def run(self, frame: Any, gpu: str | None, warn: bool = False) -> Any:
        may_move = self.options.device != "cpu" and self.options.backend != "numba"
        with _OPENING:
            fitted = _opened(self.saved, self.options, gpu if gpu and may_move else self.device)
        if UNIT in frame.columns:  # the engine has shuffled the rows
            frame = frame.sort(ROW).drop(ROW, UNIT)
        rows = cast(frames.Frame, fitted.read(frame.to_native()))
        rows = schema.with_room(fitted.for_writing(rows, "frames"), fitted, warn)
        values = fitted.complete(rows.asked) if len(frame) else rows.x
        return schema.as_promised(rows.filled(values, self.options.add_indicator, False), rows)

    def rehearse(self, empty: Any) -> Any:
        return self.run(frames.wrap(empty), None, warn=True)


_OPENING = Lock()


@lru_cache(4)
def _opened(saved: bytes, options: Options, device: str) -> Fitted:
    state = torch.load(io.BytesIO(saved), weights_only=True)
    fitted = saving.unpack(state, dataclasses.replace(options, device=device), "the model")
    return fitted.to(available(device) or torch.device("cpu"))


class NameUnits(Task):
    """Adds UNIT, a number that is the same in all the rows that inform one another."""

    def __init__(self, options: Options, model: Model | None = None) -> None:
        within = parts.within(model.stages[-1].contextual) if model else ()
        networks = next((part for part in within if isinstance(part, Networks)), None)
        self.options, self.networks = options, networks and networks.to(torch.device("cpu"))

    def run(self, frame: Any, gpu: str | None) -> Any:
        found = keys.of_frame(frame, (), _key_names(frame, self.options)[1], self.options)
        if self.networks:  # with a stamp in every row, so that a unit joins its network whole
            found = self.networks.joined(found._replace(stamp=torch.zeros(len(frame))))
        unit = like(frame[ROW], (mix(found.unit, 0) & 2**31 - 1).numpy())
        return frames.with_series(frame, [unit.alias(UNIT)])


@dataclasses.dataclass
class SampleStretches(Task):
    """Keeps a `share` of the stretches of a unit's consecutive rows. A short unit is one."""

    options: Options
    most: int  # rows of the whole sample
    share: float

    def run(self, frame: Any, gpu: str | None) -> Any:
        frame = frame.sort(ROW)
        time, group = _key_names(frame, self.options)
        found = keys.of_frame(frame, time, group, self.options)
        order = sort_by(*(key for key in (found.unit, found.stamp) if key is not None))
        unit = found.unit[order]
        step = torch.arange(len(unit)) - torch.searchsorted(unit, unit)
        chance = to_uniform(mix(unit, step // (self.most // STRETCHES + 1)))
        return frame[np.sort(order[chance < self.share].numpy())].to_native()


def _key_names(frame: Any, options: Options) -> Any:
    return keys.names_in(options, [label(own) for own in frame.columns if own not in (ROW, UNIT)])
