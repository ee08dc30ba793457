"""Statistics pooled over steps, as text and as a pandas table."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from outfeed_layers._errors import OutfeedError
from outfeed_layers._record import PHASES, Phase, Record
from outfeed_layers._statistics import Statistics

if TYPE_CHECKING:
    import pandas

COLUMNS = ("mean", "std", "min", "max", "zero_share", "dead_share", "nans", "infs")
_HEADER = ("name", "shape", "mean", "std", "min", "max", "zeros", "dead", "NaN", "inf")
_TEXT_COLUMNS = 2
_MERGED_TOGETHER = 32


class Totals:
    """The statistics of each phase and name, over the records added."""

    def __init__(self) -> None:
        self.steps: Counter[Phase] = Counter()
        self._parts: dict[Phase, dict[str, list[Statistics]]] = {}

    def add(self, record: Record) -> None:
        self.steps[record.phase] += 1
        for name, value in record.items():
            parts = self._parts.setdefault(record.phase, {}).setdefault(name, [])
            parts.append(Statistics.of(value))
            if len(parts) == _MERGED_TOGETHER:
                parts[:] = [Statistics.merge(parts)]

    def pooled(self) -> dict[Phase, dict[str, Statistics]]:
        return {
            phase: {name: Statistics.merge(parts) for name, parts in self._parts[phase].items()}
            for phase in PHASES
            if phase in self._parts
        }


def check_columns(argument: str, columns: bool | str | Iterable[str]) -> tuple[str, ...]:
    if isinstance(columns, bool):
        return COLUMNS if columns else ()
    several = isinstance(columns, Iterable) and not isinstance(columns, str)
    checked = tuple(columns) if several else (str(columns),)
    if not all(column in COLUMNS for column in checked):
        raise OutfeedError(
            f"`{argument}` must be True or some of {list(COLUMNS)}, not {columns!r}."
        )
    return checked


def format_table(title: str, summaries: Mapping[str, Statistics]) -> str:
    """The table has a column for dead units only if some units are dead."""
    rows = [list(_HEADER), *(_row(name, summary) for name, summary in summaries.items())]
    if not any(summary.dead_share > 0 for summary in summaries.values()):
        for row in rows:
            del row[_HEADER.index("dead")]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            cell.ljust(width) if index < _TEXT_COLUMNS else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
    return "\n".join([title, *lines])


def print_beside_progress_bar(params: Mapping[str, Any] | None, text: str) -> None:
    bar_is_open = (params or {}).get("verbose") in (1, "auto")
    print(f"\n{text}" if bar_is_open else text, flush=True)


def to_frame(
    keys: Sequence[str], rows: Iterable[tuple[Sequence[Any], Statistics]], left_out: Sequence[str]
) -> "pandas.DataFrame":
    """Import pandas before reading `rows`, because reading them may empty a queue."""
    try:
        import pandas
    except ImportError as error:
        raise ImportError(
            "`to_frame` needs pandas. Install it with `pip install pandas`."
        ) from error
    columns = ("size", *COLUMNS)
    cells = [(*key, *(getattr(summary, column) for column in columns)) for key, summary in rows]
    frame = pandas.DataFrame(cells, columns=[*keys, *columns]).astype({"epoch": "Int64"})
    frame.attrs["left_out"] = list(left_out)
    return frame


def records_to_frame(records: Iterable[Record], left_out: Sequence[str]) -> "pandas.DataFrame":
    rows = (
        ((record.phase, record.epoch, record.step, name), Statistics.of(value))
        for record in records
        for name, value in record.items()
    )
    return to_frame(("phase", "epoch", "step", "name"), rows, left_out)


def _row(name: str, summary: Statistics) -> list[str]:
    return [
        name if name.isprintable() else repr(name),
        str(summary.shape),
        *(f"{number:.3g}" for number in (summary.mean, summary.std, summary.min, summary.max)),
        f"{summary.zero_share:.1%}",
        f"{summary.dead_share:.1%}" if summary.unit_nonzeros else "",
        str(summary.nans),
        str(summary.infs),
    ]
