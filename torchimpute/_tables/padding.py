"""The steps that only bring the series of a batch, (..., steps, columns), to one length.

They are set apart from their series, so that they inform no fill and nothing is learnt from them.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.constants import SEARCHED_ROWS

USUAL_ZEROS = 0.01  # of the steps: where so many are zero throughout, as with rain, that is data
SERIES, EMPTY_START, PADDING = range(3)  # the parts of an entry of the batch


class Split(NamedTuple):
    """A batch's rows, followed by copies of some that serve only as evidence."""

    x: Tensor
    series: Tensor  # (rows,) on the CPU


def past(lengths: Any, leading: tuple[int, ...], device: torch.device) -> Tensor:
    """True at the steps beyond each series' length; (..., steps)."""
    given = lengths if isinstance(lengths, Tensor) else torch.from_numpy(np.array(lengths))
    if given.numel() and (given.is_floating_point() or given.dtype == torch.bool):
        raise TypeError(f"lengths has dtype {given.dtype}; pass whole numbers of steps")
    if not leading or given.shape != leading[:-1]:
        raise ValueError(
            f"lengths has shape {tuple(given.shape)} and x has rows of shape {leading}; pass x as "
            "(batch, steps, columns), as pad_sequence gives it with batch_first=True, and one "
            "length for each series"
        )
    checked = given.is_cpu and not torch.compiler.is_compiling()  # elsewhere it would have to wait
    if checked and len(wrong := given[(given < 0) | (given > leading[-1])]):
        raise ValueError(
            f"lengths holds {int(wrong[0])} and x has {leading[-1]} steps; count each series' "
            "steps before its padding"
        )
    return torch.arange(leading[-1], device=device) >= given.to(device)[..., None]


def zero_ends(x: Tensor) -> Tensor:
    """True from each end of a series up to the last step of zeros before any other value.

    Masking may have made gaps of some of those zeros.
    """
    quiet, zero = _zeros(x)
    first, last = zero & _leading(quiet), zero & _leading(quiet.flip(-1)).flip(-1)
    return _reached(first.flip(-1)).flip(-1) | _reached(last)


def zeros_are_data(x: Tensor) -> bool:
    """Whether steps of zeros are usual inside these series, or among the rows of a table."""
    if x.ndim > 2:
        x = x[~zero_ends(x)]
    zero = _zeros(x[:: len(x) // SEARCHED_ROWS + 1])[1]
    return int(zero.sum()) >= USUAL_ZEROS * len(zero)


def unlearnt(x: Tensor, padding: Tensor | None, empty_ends: bool) -> Tensor:
    """(rows,) True at the steps that a fit leaves out: the `padding`, which it finds if that is
    None, and the `empty_ends` before a series' first value and after its last."""
    if padding is None:
        padding = zero_ends(x) & (not zeros_are_data(x))
    padding = padding.view(x.shape[:-1])
    empty = padding | x.isnan().all(-1)
    if empty_ends and not empty.all():
        padding = padding | _leading(empty) | _leading(empty.flip(-1)).flip(-1)
    return padding.flatten()


def split(x: Tensor, padding: Tensor | None, empty_start: bool, causal: bool) -> Split:
    """Make a series of its own of each entry's padding, which is NaN, and of its `empty_start`.

    Empty steps at the start may be padding or gaps. So the rest is filled without them, and they
    are filled from a copy of the rest.
    """
    x = x.flatten(0, -3)
    part = torch.full(x.shape[:2], SERIES, device="cpu")
    if empty_start:
        part.masked_fill_(_leading(x.isnan().all(-1)).cpu(), EMPTY_START)
    if padding is not None:
        part.masked_fill_(padding.view(part.shape).cpu(), PADDING)
    entry = 3 * torch.arange(len(x), device="cpu")[:, None].expand_as(part)
    rows, series = x.flatten(0, 1), (entry + part).flatten()
    copied = (part == SERIES) & (part == EMPTY_START).any(1, keepdim=True)
    if causal or not copied.any():
        return Split(rows, series)
    copies = x[copied.to(x.device)]
    return Split(torch.cat([rows, copies]), torch.cat([series, entry[copied] + EMPTY_START]))


def _zeros(x: Tensor) -> tuple[Tensor, Tensor]:
    """For each step: whether it has no value but 0, and whether most of its cells are 0 too."""
    quiet = x.detach().abs().nan_to_num_().amax(-1) == 0
    return quiet, quiet & (2 * x.isnan().sum(-1) < x.shape[-1])


def _reached(flags: Tensor) -> Tensor:
    """True from the first True along the last axis on."""
    return flags.cumsum(-1) > 0


def _leading(flags: Tensor) -> Tensor:
    return ~_reached(~flags)
