"""What a portable module can carry. Anything that is not listed here is refused, never ignored.

A part that a `Stage` applies is traced with it. To add one, list it here and give it a case in
`tests/portable/test_portable.py`.
"""

from .._core import parts
from .._core.donors import Reference
from .._estimators.neighbors.estimator import Neighbors
from .._model.fitted import Fitted
from .._options import RUNTIME, Options

OPTIONS = {
    *RUNTIME, "method", "n_neighbors", "alpha", "weights", "standardize", "bounds", "categorical",
    "missing_values", "add_indicator", "max_reference", "ordinal", "snap", "keep_rows", "skips",
}  # fmt: skip
PARTS = {
    "model", "summary", "stage", "encoding", "log", "ordinals", "scores", "marginals", "blend",
    "calibration", "rules", "support", "mixture", "components", "column_mean",
    "column_neighbors", "factors", "neighbors", "reference", "local_ridge", "rlls", "lls", "knn",
    "skips", "matches", "levels", "relations", "identities", "orders",
}  # fmt: skip
RULES = {"links", "totals"}  # which only `snap` would apply
DRAWS = {"equations", "equation"}  # which no fill reads
MOST_EQUATIONS = 2**12  # of a row, over all its penalties; `resolve` solves more of them in place


def refuse_the_unknown(fitted: Fitted) -> None:
    if (rules := fitted.model.stages[-1].rules).snap and (
        rules.links or rules.totals or (rules.relations and rules.relations.identities)
    ):
        raise ValueError(
            "portable() cannot carry snap=True on a table with linked answers, totals or ratios, "
            "whose repair takes steps that depend on the row; fit without snap"
        )
    usual = vars(Options())
    options = [
        f"{name}={value!r}"
        for name, value in vars(fitted.options).items()
        if name not in OPTIONS and value != usual[name]
    ]
    unknown = [p.name for p in parts.within(fitted.model) if p.name not in PARTS | RULES | DRAWS]
    if options or unknown:
        what = " or ".join(options) or f"the model's {unknown[0]!r}"
        raise ValueError(
            f"portable() cannot carry {what}; {'fit without it, or ' * bool(options)}export the "
            "Imputer itself with torch.export, and import torchimpute where the program is loaded"
        )
    for own in fitted.model.stages[-1].estimators:
        if isinstance(own, Neighbors):
            _refuse_many_equations(own.reference, len(getattr(own.local, "alphas", ())))


def _refuse_many_equations(reference: Reference, penalties: int) -> None:
    if penalties * min(reference.k, reference.donors.shape[1]) > MOST_EQUATIONS:
        raise ValueError(
            f"portable() cannot carry n_neighbors={reference.k} with {penalties} values of alpha "
            f"on a table this wide; fit with at most {MOST_EQUATIONS // penalties} neighbours"
        )
