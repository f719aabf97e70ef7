"""Fill the gaps in a table by regularized local least squares, batched in PyTorch."""

from .module import Explanation, Imputer, impute

__all__ = ["Explanation", "Imputer", "impute"]
