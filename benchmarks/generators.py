"""Seeded tables, for the benchmarks and the tests."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.signal import lfilter
from scipy.special import ndtr


def gappy(rows=80, columns=4, missing=0.2, seed=0):
    """A float64 tensor of two factors and noise, with gaps."""
    generator = torch.Generator().manual_seed(seed)
    mixing = torch.randn(2, columns, generator=torch.Generator().manual_seed(columns))
    x = torch.randn(rows, 2, generator=generator) @ mixing
    x = (x + 0.2 * torch.randn(rows, columns, generator=generator)).double()
    return x.masked_fill(torch.rand(rows, columns, generator=generator) < missing, torch.nan)


def numbers(rows=60, columns=4, share=0.1, seed=0):
    """An array like `gappy`, in tens about 50, as a file might hold them."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 2)) @ np.random.default_rng(0).normal(size=(2, columns))
    return with_gaps(10 * x + rng.normal(size=x.shape) + 50, share, rng)


def curved(seed, rows, columns, share=0.0, dtype=np.float64):
    """Curved, noisy columns in different units. Every row keeps a cell."""
    rng, mixing = np.random.default_rng(seed), np.random.default_rng(columns)
    x = np.sin(rng.normal(size=(rows, 3)) @ mixing.normal(size=(3, columns)) / 2)
    x = (x + 0.1 * rng.normal(size=x.shape) + 1) * mixing.uniform(0.5, 4, columns)
    hidden = rng.random(x.shape) < share
    hidden[np.arange(rows), rng.integers(columns, size=rows)] = False
    return np.where(hidden, np.nan, x).astype(dtype)


def walks(rows, columns, share=0.2):
    """A float32 tensor whose rows are random walks. Column 0 is whole, and so can be categories."""
    generator = torch.Generator().manual_seed(rows)
    x = torch.randn(rows, columns, generator=generator).cumsum(1)
    x[:, 0] = x[:, 0].round()
    return x.masked_fill(torch.rand(x.shape, generator=generator) < share, torch.nan)


def surface(rows, columns, dimensions):
    """Noisy float32 rows on a curved surface, with no gaps."""
    rng = np.random.default_rng(columns)
    x = rng.normal(size=(rows, dimensions)) @ rng.normal(size=(dimensions, columns))
    x = np.tanh(x / np.sqrt(dimensions))
    return (x / x.std(0) + rng.normal(scale=0.05, size=x.shape)).astype(np.float32)


def sensors(steps, columns=3, units=1, seed=0):
    """Hourly readings that drift together and follow the day; (units, steps, columns)."""
    rng, hours = np.random.default_rng(seed), np.arange(steps)[:, None]
    shocks = rng.normal(size=(units, steps, columns)) + rng.normal(size=(units, steps, 1))
    drift = lfilter([0.2], [1, -0.97], shocks, axis=1)
    return (
        20
        + drift
        + np.sin(2 * np.pi * hours / 24 + np.arange(columns))
        + rng.normal(size=(units, 1, columns))
    )


def intensities(rows, columns, seed=0):
    """Positive values over decades: an abundance for each row, and 0.4 bits of noise."""
    rng = np.random.default_rng(seed)
    return 2 ** (rng.normal(20, 2.5, (rows, 1)) + rng.normal(0, 0.4, (rows, columns)))


def survey(rows, seed=0):
    """A frame with a 0/1 item, a 1-to-6 item and a skewed income, which all depend on age."""
    import pandas as pd

    rng = np.random.default_rng(seed)
    age, urban = rng.normal(size=rows), rng.random(rows) < 0.5
    health = np.clip(np.round(3.7 - 0.5 * age + 1.1 * rng.normal(size=rows)), 1, 6)
    noise = rng.gamma(6, size=rows) / 6**0.5 - 6**0.5
    income = 1 + 0.4 * health + 0.4 * age + 0.4 * urban + 0.4 * age * urban + 0.8 * noise
    smoker = rng.random(rows) < 1 / (1 + np.exp(0.8 * income - 0.4 * age - 1.4))
    columns = {"age": age, "urban": urban, "health": health, "income": income, "smoker": smoker}
    return pd.DataFrame(columns, dtype=float)


def registry(rows, levels, seed=0):
    """A frame of two categories, and five numbers that their levels shift."""
    import pandas as pd

    rng = np.random.default_rng(seed)
    (a, b), effects = rng.integers(levels, size=(2, rows)), rng.normal(size=(2, levels, 3))
    shifts = np.c_[effects[0, a], effects[1, b, :2]] * [1, 1, 0.5, 1, 0.3]
    shared = 0.4 * rng.normal(size=(rows, 2)) @ rng.normal(size=(2, 5))
    frame = pd.DataFrame(shifts + shared + 0.3 * rng.normal(size=(rows, 5)), columns=list("vwxyz"))
    return frame.assign(
        town=pd.Categorical([f"t{i}" for i in a]), job=pd.Categorical([f"j{i}" for i in b])
    )


def with_outages(x, share=0.1, length=12, seed=1):
    """(..., steps, columns) with each column lost in runs of `length` steps."""
    shape = (*x.shape[:-2], x.shape[-2] // length + 1, x.shape[-1])
    lost = np.repeat(np.random.default_rng(seed).random(shape) < share, length, -2)
    return np.where(lost[..., : x.shape[-2], :], np.nan, x)


def with_gaps(x, share=0.2, rng=1):
    """An array with about `share` of its cells hidden at random. `rng` may be a seed."""
    return np.where(np.random.default_rng(rng).random(x.shape) < share, np.nan, x)


class Proteins(NamedTuple):
    """Log2 intensities, with a row for each protein, and the first condition's samples first."""

    readings: np.ndarray  # NaN where they were lost
    truth: np.ndarray
    change: np.ndarray  # (proteins,) from the first condition to the second
    switched: np.ndarray  # (proteins,) 1 if it is off in the first, -1 if in the second, else 0


def proteins(samples, rows=3000, softness=0.8, seed=0, changed=0.1):
    """Two conditions of so many samples. The lowest fifth of the values is lost, and 2% at random.

    Some proteins change 2 to 6 times, and 2%, all of the upper half, are off in one condition.
    """
    rng, condition = np.random.default_rng(seed), np.repeat([-0.5, 0.5], samples)
    level, kind, sign = rng.normal(22, 2, rows), rng.random(rows), rng.choice([-1, 1], rows)
    change = sign * rng.uniform(1, 2.5, rows) * (kind < changed)
    switched = sign * ((kind > 0.96) & (level > 22))
    noise = rng.normal(size=(rows, 2 * samples)) * 0.35 * rng.lognormal(0, 0.3, (rows, 1))
    truth = level[:, None] + np.outer(change, condition) + noise
    truth[np.outer(switched, condition) < 0] = -np.inf
    lost = rng.random(truth.shape) < np.maximum(ndtr((20.3 - truth) / softness), 0.02)
    return Proteins(np.where(lost, np.nan, truth), truth, change, switched)
