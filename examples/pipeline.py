"""Swap KNNImputer for LLSImputer in a scikit-learn pipeline, on the diabetes table."""

import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.impute import KNNImputer
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from torchimpute.sklearn import LLSImputer

x, y = load_diabetes(return_X_y=True)
x[np.random.default_rng(0).random(x.shape) < 0.3] = np.nan

print("Cross-validated R2 with 30% of the cells hidden:")
for imputer in (LLSImputer(), KNNImputer()):
    pipeline = make_pipeline(StandardScaler(), imputer, Ridge())
    print(f"  {type(imputer).__name__:12} {cross_val_score(pipeline, x, y).mean():.3f}")
