"""Fill concentrations that fell under a detection limit, and draw them on a log axis.

Usage: python examples/detection_limit.py [PICTURE]
"""

import sys

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import torchimpute

rng = np.random.default_rng(0)
logs = rng.normal(size=(400, 1)) * [1.2, 1, 0.8, 1] + rng.normal(0, 0.4, (400, 4))
truth = pd.DataFrame(np.exp(logs), columns=["lead", "zinc", "copper", "iron"])
lost = truth["lead"] < 0.5
samples = truth.assign(lead=truth["lead"].mask(lost))

filled = torchimpute.impute(samples, censored={"lead": ("below", 0.5)})["lead"]
for name, fills in ("torchimpute", filled[lost]), ("half the limit", 0.25):
    errors = np.log(fills / truth["lead"][lost])
    print(f"{name:15} RMSE of the logs {np.sqrt(np.mean(errors**2)):.2f}")

figure = Figure((8, 3.2), dpi=110, layout="constrained")
left, right = figure.subplots(1, 2)
bins = 0.5 * 2 ** np.arange(-5, 7, 0.5)
left.hist(filled[~lost], bins, color="0.6", label="observed")
left.hist(filled[lost], bins, color="#0072b2", label="filled")
left.hist(truth["lead"][lost], bins, histtype="step", color="k", label="lost")
left.set(xscale="log", xlabel="lead", ylabel="samples")
right.scatter(truth["lead"][lost], filled[lost], 12, "#0072b2")
right.axline((0.1, 0.1), (0.5, 0.5), color="k", lw=0.7)
right.set(
    xscale="log", yscale="log", xlabel="lost value", ylabel="fill", xlim=(0.01, 1), ylim=(0.01, 1)
)
for axes in left, right:
    axes.tick_params(which="minor", labelbottom=False, labelleft=False)
    axes.spines[["top", "right"]].set_visible(False)
left.legend(frameon=False)
figure.savefig(sys.argv[1] if sys.argv[1:] else "detection-limit.png")
