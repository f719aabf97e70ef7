"""Warnings that point at the user's own line, however deep in the libraries they arise."""

import inspect
import warnings

LIBRARIES = ("torchimpute", "torch", "sklearn", "joblib")


def warn_caller(warning: Warning | str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)
