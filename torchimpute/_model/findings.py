"""What `fit` noticed, as data. Columns are positions among those that are used."""

from dataclasses import dataclass


class Finding:
    """`_notices.py` has the words for each kind."""


@dataclass(frozen=True)
class EmptyColumns(Finding):
    columns: list[int]


@dataclass(frozen=True)
class WildValues(Finding):
    columns: list[int]


@dataclass(frozen=True)
class FewCompleteRows(Finding):
    count: int
    method: str
