"""What `fit` noticed, in words."""

import inspect
import warnings
from collections.abc import Iterable, Mapping, Sequence

from ._model import findings
from ._model.findings import Finding
from ._tables.columns import Label, by_reason, listing


def describe(finding: Finding, names: Sequence[Label]) -> str:
    """A sentence or two. `names` are those of the columns that are used."""

    def named(columns: Iterable[int]) -> str:
        return listing([names[j] for j in columns])

    match finding:
        case findings.EmptyColumns(columns):
            return (
                f"The reference has no value in {named(columns)}, so gaps there are filled with "
                "0, or the bound nearest to it."
            )
        case findings.WildValues(columns):
            return (
                f"The reference has values far from all the others in {named(columns)}. They are "
                "kept but inform no fill; if they mark gaps, replace them with NaN."
            )
        case findings.FewCompleteRows(count, method):
            return (
                f"The reference has too few complete rows ({count}) for method={method!r}, so "
                "pre-filled rows serve as donors."
            )
    raise NotImplementedError(finding)


def warn(noticed: list[Finding], names: Sequence[Label], passed: Mapping[Label, str]) -> None:
    """One warning for it all, at the line where the user's code called into the libraries."""
    notices = [describe(finding, names) for finding in noticed]
    if passed:
        reasons = ", ".join(by_reason(passed))
        notices.insert(0, f"Passed through, neither used nor filled: {reasons}.")
    libraries = ("torchimpute", "torch", "sklearn", "joblib")
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in libraries:
        frame, level = frame.f_back, level + 1
    if notices:
        warnings.warn(" ".join(notices), stacklevel=level)
