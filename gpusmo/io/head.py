"""The head of a text table: its separator, its titles, its width and its header.

Sniffers guess where these are unclear, or drop the rows above a ragged one. This stops instead.
"""

import itertools
import re
import statistics
from collections.abc import Iterator
from typing import Any

from gpusmo.io.basics import FileError, PathLike, quoted
from gpusmo.io.delimited import Row, cells_of, rows_of
from gpusmo.io.layout import Reading

# The rows that decide the separator, the width and the header. More are surer, and slower.
HEAD_ROWS = 200
# The same for a table whose lines are longer than WIDE_LINE characters.
WIDE_HEAD_ROWS = 10
WIDE_LINE = 20_000
# In order of preference: a comma beside one of the first three is a decimal comma.
SEPARATORS = "\t;|, "
MISSING = {"", "?", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
TRUTH_VALUES = {"true": "1", "false": "0"}

_EMPTY = re.compile(r'("\s*")?\s*')


def number(cell: str) -> float | None:
    cell = cell.strip().replace(",", ".").replace("−", "-")
    try:  # Python would read 1_2 as 12.
        return None if "_" in cell else float(TRUTH_VALUES.get(cell.lower(), cell))
    except ValueError:
        return None


def _is_word(cell: str) -> bool:
    return number(cell) is None and cell.lower() not in MISSING


def _used(cells: list[str]) -> int:
    """The number of cells, less the empty ones at the end."""
    return next((i + 1 for i in reversed(range(len(cells))) if cells[i].strip()), 0)


def _find_separator(lines: list[str]) -> str:
    """The separator that most of some lines from all over the head have."""
    head = list(itertools.islice(filter(re.compile(r"\d").search, lines), HEAD_ROWS))
    head = head if len(head) > 1 else lines[:HEAD_ROWS]  # a table may be all words
    sample = (re.sub('"[^"]*"', "x", x.strip()[:2000]) for x in head[:: -1 - len(head) // 10])
    found = [next(filter(line.__contains__, SEPARATORS), None) for line in sample]
    return statistics.mode([*filter(None, found)] or ",")


class Head:
    """`rows` ends up as those of the data, `count` as their width, and `names` as any header."""

    def __init__(self, path: PathLike, lines: list[str], reading: Reading) -> None:
        self.path, self.reading, self.names = path, reading, None
        self.separator = reading.separator or _find_separator(lines)
        self.rows = rows = rows_of(path, lines, self.separator)
        if not rows:
            raise FileError(path, "it holds no rows.")
        wide = max(map(len, lines[:HEAD_ROWS])) > WIDE_LINE
        head = list(self.cells(rows[: WIDE_HEAD_ROWS if wide else HEAD_ROWS]))
        self.count = statistics.mode(map(_used, reversed(head)))
        while self.is_title(head[0]):
            del head[0], rows[0]
        if self.lacks_corner(head[0]):
            head[0].insert(0, "")
            rows[0] = Row(rows[0].line, self.separator + rows[0].text, self.count)
        if self.has_header(head) if reading.header is None else reading.header:
            self.count = max(self.count, _used(head[0]))
            self.evened(rows.pop(0))
            self.names = [name.strip() for name in head.pop(0)[: self.count]]
        elif reading.trained and self.count < reading.trained.width <= len(head[0]):
            self.count = reading.trained.width  # the last features are mostly gaps
        if not head:
            raise FileError(path, "it holds a header, but no rows.")
        self.check_last_column(head)

    def columns(self) -> list[Any]:
        """The data, as PyArrow's columns of strings."""
        return cells_of(map(self.evened, self.rows), self.separator, self.count).columns

    def cells(self, rows: list[Row]) -> Iterator[list[str]]:
        """The cells of some rows, whatever their widths."""
        for start in range(0, len(rows), HEAD_ROWS):
            part = rows[start : start + HEAD_ROWS]
            width = max(row.width for row in part)
            texts = (row.text + self.separator * (width - row.width) for row in part)
            columns = cells_of(texts, self.separator, width).to_pydict().values()
            yield from (cells[: row.width] for row, *cells in zip(part, *columns, strict=True))

    def evened(self, row: Row) -> str:
        """The row's text with `count` cells. It is an error unless those beyond are empty."""
        if row.width == self.count:
            return row.text
        text, *extra = row.text.rsplit(self.separator, max(row.width - self.count, 0))
        if not extra or not all(map(_EMPTY.fullmatch, extra)):
            problem = f"{_used(next(self.cells([row])))} cells where other rows have {self.count}"
            advice = f"Mend or remove the line, or pass --separator if it is not {self.separator!r}"
            raise FileError(self.path, f"{problem}. {advice}.", row.line)
        return text

    def is_title(self, cells: list[str]) -> bool:
        return _used(cells) < self.count and number(cells[0]) is None and _used(cells[1:]) == 0

    def lacks_corner(self, first: list[str]) -> bool:
        """Whether it is from R's write.table: quoted row names, with no header cell above them."""
        starts = [row.text.startswith('"') for row in self.rows[:2]]
        return len(first) == self.count - 1 and starts == [True, True] and all(map(_is_word, first))

    def has_header(self, head: list[list[str]]) -> bool:
        """Whether the first row has words above numbers. It is an error if it is not clear."""
        whole, trained = [cell.strip() for cell in head[0]], self.reading.trained
        first = whole[: self.count]
        below = [cells for cells in head[1:21] if len(cells) >= len(first)]
        if any(key in whole and not key.isdecimal() for key in self.reading.columns):
            return True
        if (
            trained
            and trained.names
            and {*map(str.casefold, trained.names)} <= {*map(str.casefold, whole)}
        ):
            return True
        if trained and trained.text and not below:
            return False
        columns = [[cells[i].strip() for cells in below] for i in range(len(first))]
        numeric = [2 * sum(number(c) is not None for c in cells) > len(cells) for cells in columns]
        above = list(itertools.compress(first, numeric)) if below else first[:-1] or first
        words = list(filter(_is_word, above))
        # pandas names columns 0, 1, 2... unless it is told otherwise.
        counting = first[1:] if first[0] == "" else first
        counts = len(counting) > 2 and all(cell == str(i) for i, cell in enumerate(counting[:-1]))
        named = all(number(cell) is None for cell in above)
        if words and (named or (_is_word(first[-1]) and numeric[-1])):
            return True
        # Above labels that repeat, a word that no other row has may be their column's name.
        # A few rows to predict are too few to tell.
        repeating = [
            i
            for i, cells in enumerate(columns)
            if 0 < 2 * len(set(cells)) <= len(cells) and not numeric[i] and _is_word(first[i])
        ]
        enough = trained is None or len(head) > 20
        lone = [i for i in repeating if enough and not self.recurs(first[i], i)]
        if (counts and lone) or (1 < len(lone) == len(repeating) and not any(numeric)):
            return True
        if words or counts or lone:
            advice = "Pass --header if it names the columns, or --no-header if it is data."
            which = f" (see {quoted(words[0])})" if words else ""
            problem = f"this may or may not be a header{which}. {advice}"
            raise FileError(self.path, problem, self.rows[0].line)
        return False

    def recurs(self, word: str, column: int) -> bool:
        """Whether a row below the first has this word in this column."""
        rows = [
            row
            for row in self.rows[1:]
            if row.width > column and word.partition('"')[0] in row.text
        ]
        return any(cells[column].strip() == word for cells in self.cells(rows))

    def check_last_column(self, head: list[list[str]]) -> None:
        """With no header, an empty last column may be the labels, all missing."""
        unsaid = self.reading.needs_labels and self.reading.label is None and not self.names
        if unsaid and self.separator != " " and all(len(cells) > self.count for cells in head):
            problem = "the last column is empty, so the labels may be missing."
            advice = f"If the rows merely end in a separator, pass --label {self.count}."
            raise FileError(self.path, f"{problem} {advice}", self.rows[0].line)
