"""What was noticed in a table, as data. Columns are positions among those that are used."""

from dataclasses import dataclass


class Finding:
    """`_notices.py` has the words for each kind."""


@dataclass(frozen=True)
class EmptyColumns(Finding):
    columns: list[int]


@dataclass(frozen=True)
class ScarceColumns(Finding):
    values: dict[int, int]  # how many each has


@dataclass(frozen=True)
class Withheld(Finding):
    """Columns whose rare values, or all of whose values, a model without rows may not learn."""

    partly: list[int]
    wholly: list[int]


@dataclass(frozen=True)
class EmptyRows(Finding):
    count: int


@dataclass(frozen=True)
class RowsLeft(Finding):
    """Of a censored table, since they have no reading."""

    count: int


@dataclass(frozen=True)
class Skipped(Finding):
    """Gaps that do not apply, and are left. The `signs` are the columns that show it."""

    columns: list[int]
    signs: list[int]
    count: int | None = None  # once they have all been seen


@dataclass(frozen=True)
class Outliers(Finding):
    columns: list[int]


@dataclass(frozen=True)
class FarReadings(Finding):
    """In the rows that are being filled."""

    columns: list[int]


@dataclass(frozen=True)
class Codes(Finding):
    values: dict[int, list[float]]


@dataclass(frozen=True)
class ColumnsApart(Finding):
    pairs: int
    example: tuple[int, int]


@dataclass(frozen=True)
class Unpredictable(Finding):
    columns: list[int]
    gaps: int


@dataclass(frozen=True)
class FewCompleteRows(Finding):
    count: int
    method: str


@dataclass(frozen=True)
class UnusedContext(Finding):
    """Names in the table as it was given. The time is True for a pandas index."""

    time: str | tuple[str, ...] | bool | None
    group: str | None


@dataclass(frozen=True)
class UselessKey(Finding):
    """The time or the group cannot inform most rows."""

    cause: str  # "unnamed", "single", "undated" or "shared"
    rows: int


@dataclass(frozen=True)
class NothingEarlier(Finding):
    """In one causal call, gaps that come before all the readings of their column."""

    columns: list[int]


@dataclass(frozen=True)
class LooksCensored(Finding):
    side: str
