"""What was noticed in a table, in words."""

import shlex
import warnings
from collections.abc import Iterable, Mapping, Sequence

from ._model import findings
from ._model.findings import Finding
from ._options import several
from ._tables.caller import warn_caller
from ._tables.columns import GROUP, TIME, Label, by_reason, counted, listing


class TableWarning(UserWarning):
    """It carries its findings, so that the command line can merge those of many batches."""

    noticed: Sequence[Finding] = ()


def describe(finding: Finding, names: Sequence[Label], shell: bool = False) -> str:
    """A sentence or two. `names` are those of the used columns. In a `shell`, options are flags."""

    markers = "--na" if shell else "missing_values"

    def named(columns: Iterable[int]) -> str:
        return listing([names[j] for j in columns])

    match finding:
        case findings.EmptyColumns(columns):
            return (
                f"The reference has no value in {named(columns)}, so gaps there are filled with "
                "0, or the bound nearest to it."
            )
        case findings.Outliers(columns):
            return (
                f"The reference has values far from all the others in {named(columns)}. They are "
                f"kept but inform no fill; if they mark gaps, name them in {markers}."
            )
        case findings.Codes(values):
            codes = {names[j]: " and ".join(f"{v:.7g}" for v in own) for j, own in values.items()}
            return (
                f"What looks like a code for a gap is in {', '.join(by_reason(codes))}. It is kept "
                f"but informs no fill; if it is one, name it in {markers} to have it filled."
            )
        case findings.FarReadings(columns):
            return (
                f"There are values far outside the fitted ones in {named(columns)}. They are kept "
                f"but inform no fill; if they mark gaps, name them in {markers}, and if they are "
                "real, fit on rows that have such values."
            )
        case findings.ScarceColumns(values):
            counts = {names[j]: counted(count, "value") for j, count in values.items()}
            return (
                f"The reference has only a handful of values in {', '.join(by_reason(counts))}, "
                "so fills there are little more than guesses."
            )
        case findings.Withheld(partly, wholly):
            said = (
                ("the rare values in {} inform no fill and are never filled in", partly),
                ("fills in {} are guesses", wholly),
            )
            lost = [words.format(named(columns)) for words, columns in said if columns]
            return (
                "A model without rows learns nothing from fewer than ten of them, so "
                f"{', and '.join(lost)}."
            )
        case findings.EmptyRows(count):
            return (
                f"No value is known in {counted(count, 'row')}, where the fills are column means."
            )
        case findings.RowsLeft(count):
            return f"Left unfilled: {counted(count, 'row')} with no reading at all."
        case findings.Skipped(columns, signs, count):
            gaps = "gaps" if count is None else counted(count, "gap")
            option = "--skips fill" if shell else "skips='fill'"
            return (
                f"Left unfilled: {gaps} in {named(columns)} where, to judge by {named(signs)}, "
                "such rows never have a value, as with a skipped question. If the values exist and "
                f"were only not measured, as in merged studies, pass {option}."
            )
        case findings.ColumnsApart(pairs, example):
            return (
                f"The reference has {counted(pairs, 'pair')} of columns that are never seen "
                f"together, such as {named(example)}. Neither can inform the other's fills; add "
                "rows that have both."
            )
        case findings.UnusedContext(time, group):
            given = {name: value for name, value in (("time", time), ("group", group)) if value}
            spelt = (
                f"--{k} {shlex.quote(','.join(map(str, several(v))))}" if shell else f"{k}={v!r}"
                for k, v in given.items()
            )
            verbs = {"time": "follow one another in time", "group": "belong to units"}
            return (
                f"If the rows {' and '.join(verbs[name] for name in given)}, pass "
                f"{(' ' if shell else ', ').join(spelt)} for better fills."
            )
        case findings.UselessKey(cause, rows):
            group, some = "--group" if shell else "group", counted(rows, "row")
            return {
                "unnamed": f"The group is blank in {some}, so those get no help from their unit. "
                "If a unit is named only on its first row, repeat the name on every row, as "
                "pandas' ffill does.",
                "single": f"In {some} the unit has no other row, so the group cannot inform their "
                f"fills. Let {group} name what several rows share.",
                "undated": f"The time is blank in {some}, so those get no help from it. If a date "
                "is written only where it changes, repeat it on every row, as pandas' ffill does.",
                "shared": f"In {some} the time is that of other rows too, and they count as "
                f"repeated readings. If they belong to different units, name those in {group}; if "
                "they follow one another, add the column with the finer time.",
            }[cause]
        case findings.NothingEarlier(columns):
            return (
                f"The first gaps in {named(columns)} come before any reading, so a causal fill "
                "leaves them. To fill them too, give earlier rows as the reference."
            )
        case findings.LooksCensored(side):
            option = f"--censored {side}" if shell else f"censored={side!r}"
            return (
                f"The gaps look like values {side} a detection limit. If they are, pass {option}, "
                f"or the fills will be too {'high' if side == 'below' else 'low'}."
            )
        case findings.Unpredictable(columns, gaps):
            return (
                f"Nothing clearly beats the mean in {named(columns)}, so expect no better of "
                f"{counted(gaps, 'fill')} there."
            )
        case findings.FewCompleteRows(count, method):
            return (
                f"The reference has too few complete rows ({count}) for method={method!r}, so "
                "pre-filled rows serve as donors."
            )
    raise NotImplementedError(finding)


def warn(noticed: Iterable[Finding], names: Sequence[Label], passed: Mapping[Label, str]) -> None:
    """One warning for it all, at the line where the user's code called into the libraries."""
    if _ignored():  # the findings take time to work out
        return
    noticed = list(noticed)
    notices = [describe(finding, names) for finding in noticed]
    if passed := {name: why for name, why in passed.items() if why not in (TIME, GROUP)}:
        reasons = ", ".join(by_reason(passed))
        notices.insert(0, f"Passed through, neither used nor filled: {reasons}.")
    if notices:
        warning = TableWarning(" ".join(notices))
        warning.noticed = noticed
        warn_caller(warning)


def _ignored() -> bool:
    """Whether the first filter that could match a UserWarning ignores every one."""
    for action, message, category, module, line in warnings.filters:
        if issubclass(UserWarning, category):
            return action == "ignore" and not (message or module or line)
    return False
