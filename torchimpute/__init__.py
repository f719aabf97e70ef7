"""Fill the gaps in a table by regularized local least squares, batched in PyTorch."""

import importlib
from types import ModuleType

from . import functional, metrics
from .diagnostics import plot_draws
from .evaluation import Evaluation, evaluate
from .module import Explanation, Imputer, impute
from .pooling import Pooled, pool

__version__ = "0.3.0"
__all__ = [
    "Evaluation",
    "Explanation",
    "Imputer",
    "Pooled",
    "evaluate",
    "functional",
    "impute",
    "metrics",
    "plot_draws",
    "pool",
]


def __getattr__(name: str) -> ModuleType:
    """`torchimpute.sklearn` needs scikit-learn, so it is imported when it is first named."""
    if name == "sklearn":
        return importlib.import_module(".sklearn", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
