"""From a frame with gaps to pooled regression coefficients. It needs statsmodels and Matplotlib.

The table is the diabetes study of Efron, Hastie, Johnstone and Tibshirani (2004).
"""

import numpy as np
import statsmodels.formula.api as smf
from sklearn.datasets import load_diabetes

import torchimpute

whole = load_diabetes(as_frame=True, scaled=False).frame
frame = whole.mask(np.random.default_rng(0).random(whole.shape) < 0.2)
formula = "target ~ age + C(sex) + bmi + bp"

imputer = torchimpute.Imputer().fit(frame)  # the outcome too, or the slopes would shrink
fits = [smf.ols(formula, completed).fit() for completed in imputer.sample(frame, 20)]
pooled = torchimpute.pool(fits)
print(pooled)
print("Age and sex together:", pooled.test(["age", "C(sex)[T.2.0]"]))
torchimpute.plot_draws(imputer, frame, "draws.png", ["sex", "bmi", "s4", "target"])

print("\nWithout gaps:", smf.ols(formula, whole).fit().params.round(3).to_string(), sep="\n")
