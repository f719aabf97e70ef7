"""Hide a fifth of the Wisconsin breast cancer table (WDBC), fill it, and measure the error."""

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.impute import KNNImputer, SimpleImputer

import torchimpute

truth = load_breast_cancer().data
hidden = np.random.default_rng(0).random(truth.shape) < 0.2
x = np.where(hidden, np.nan, truth)
scale = np.nanstd(x, axis=0)  # KNNImputer does not standardize, so it is done for it

fills = {
    "torchimpute": torchimpute.impute(x),
    "KNNImputer": KNNImputer().fit_transform(x / scale) * scale,
    "column mean": SimpleImputer().fit_transform(x),
}

print(f"WDBC, {len(x)} x {x.shape[1]}, {hidden.sum()} cells hidden. RMSE in standard deviations:")
for name, filled in fills.items():
    errors = ((filled - truth) / truth.std(axis=0))[hidden]
    print(f"  {name:12} {np.sqrt(np.mean(errors**2)):.3f}")
