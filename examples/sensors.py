"""Fill an outage in hourly sensor readings, and draw the fill with its 90% band.

Usage: python examples/sensors.py [PICTURE]
"""

import sys

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.signal import lfilter

import torchimpute

rng, hours = np.random.default_rng(0), np.arange(24 * 40)[:, None]
weather = lfilter([0.25], [1, -0.97], rng.normal(size=(len(hours), 1)), axis=0)
drift = lfilter([0.1], [1, -0.9], rng.normal(size=(len(hours), 3)), axis=0)
readings = 15 + weather + drift + [2, 1, 3] * np.sin(2 * np.pi * hours / 24 + [0, 0.6, 1.2])
truth = pd.DataFrame(readings, columns=["roof", "cellar", "yard"])

log = truth.mask(np.repeat(rng.random((80, 3)) < 0.08, 12, 0))  # a sensor fails for half a day
log.iloc[500:530] = np.nan  # and then the logger does, for 30 hours
log["date"] = pd.date_range("2024-03-01", periods=len(log), freq="h")

found = torchimpute.Imputer(time="date").fit(log).explain(log)
lines = log[truth.columns].interpolate(limit_direction="both")
for name, filled in ("torchimpute", found.values[truth.columns]), ("interpolation", lines):
    errors = (filled - truth).to_numpy()[log[truth.columns].isna()]
    print(f"{name:14} RMSE {np.sqrt(np.mean(errors**2)):.2f}")

figure, shown = Figure((8, 3.2), dpi=110, layout="constrained"), slice(460, 570)
axes, when = figure.subplots(), hours[shown, 0]
fill, band = found.values["roof"][shown], 1.645 * found.std["roof"][shown]
axes.fill_between(when, fill - band, fill + band, color="#0072b2", alpha=0.2, lw=0)
axes.plot(when, fill, color="#0072b2", label="fill, with its 90% band")
axes.plot(when, lines["roof"][shown], color="#e69f00", label="interpolation")
axes.plot(when, truth["roof"][shown], "k:", label="lost values")
axes.plot(when, log["roof"][shown], "k", label="readings")
axes.set(xlabel="hour", ylabel="roof, °C")
axes.spines[["top", "right"]].set_visible(False)
figure.legend(loc="outside upper center", ncols=4, frameon=False)
figure.savefig(sys.argv[1] if sys.argv[1:] else "sensors.png")
