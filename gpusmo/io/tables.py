"""Tables, as text or Parquet. PyArrow reads the cells, and this makes features and labels of them.

Text is read as columns of strings, so that a gap or a stray word is still there to be judged.
"""

import contextlib
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpusmo.io.basics import FileError, PathLike, quoted
from gpusmo.io.head import MISSING, TRUTH_VALUES, Head, number
from gpusmo.io.layout import Dataset, Reading, choose_columns, tidy_labels
from gpusmo.kernels.problem import Flags, Floats, Ints

# A text column names its rows if most of them differ, and either all do or more than this many.
FEW_CATEGORIES = 10

_CLASS_NAMES = {"-", "none"}  # those of MISSING that, among other words, are words too
_PLAIN_NUMBER = r"^-?\d+\.?\d*([eE][-+]?\d+)?$"
# A number with grouping, a sign such as $ or <, or a unit; but not 1st or 2nd.
_QUANTITY = re.compile(r"\W*\d[\d.,'’\s]*(?!(st|nd|rd|th)$)\W*[^\W\d_]*")
# Digits that a number would not give back: after a leading zero, or more than a float holds.
_CODE = re.compile(r"0\d+|\d{16,}")
# A comma that cannot be one that groups thousands.
_DECIMAL_COMMA = re.compile(r",(?!\d{3}(?![\deE]))|(?<!\d)0?,|\d{4},")


def read_text_table(path: PathLike, lines: list[str], reading: Reading) -> Dataset:
    head = Head(path, lines, reading)
    return Table(path, head.columns(), head.names, reading, [row.line for row in head.rows]).read()


def read_parquet(path: PathLike, reading: Reading) -> Dataset:
    from pyarrow.parquet import ParquetFile

    with open(path, "rb") as file:
        try:
            table = ParquetFile(file).read()
        except (pa.ArrowException, OSError) as error:
            raise FileError(path, f"not a readable Parquet file ({error}).") from error
    if not len(table):
        raise FileError(path, "it holds no rows.")
    # pandas writes a frame's index last, where the labels belong.
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    return Table(path, list(map(_plain, table.columns)), table.column_names, reading).read(index)


def _plain(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """A Parquet column, with no dictionary, floats for decimals, and one type for all text."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    if pa.types.is_decimal(cells.type):
        return cells.cast(pa.string()).cast(pa.float64())
    textual = cells.type in ("large_string", "string_view", "null")
    return cells.cast(pa.string()) if textual else cells


@dataclass
class Table:
    path: PathLike
    cells: list[pa.ChunkedArray]  # by column
    names: list[str] | None
    reading: Reading
    lines: list[int] | None = None  # each row's, if the file is text
    _written: list[int] = field(default_factory=list)  # the columns whose numbers were text

    def read(self, index: Sequence[str] = ()) -> Dataset:
        columns = choose_columns(self.path, len(self.cells), self.names, self.reading, index)
        parts = [self._feature(column, column in columns.text) for column in columns.features]
        readers: Any = self._labels, self._ids, self._weights, self._groups
        y, ids, weights, groups = (
            None if column is None else read(column)
            for read, column in zip(readers, columns.roles, strict=True)
        )
        self._check_marks()
        text = [place for place, part in enumerate(parts) if part.dtype == object]
        layout = replace(columns.layout, text=text or None)
        return Dataset(np.stack(parts, axis=1), y, layout, True, ids, weights, groups)

    def _fault(self, column: int, row: Any, problem: str) -> FileError:
        """`problem` follows the column's name, and has {} for the cell."""
        name = self.names[column] if self.names else column + 1
        problem = f"column {quoted(name)} {problem.format(quoted(self.cells[column][int(row)]))}"
        if self.lines is None:
            return FileError(self.path, f"in row {row + 1}, {problem}")
        return FileError(self.path, problem, self.lines[row])

    def _feature(self, column: int, is_text: bool) -> np.ndarray:
        """Numbers, or objects that are text. A gap is NaN."""
        if is_text:
            return self._text(column)
        values, words = self._numbers(column)
        trained = self.reading.trained
        if words.any() and not trained and self._is_text(column):
            return self._text(column)
        if words.any():
            advice = "Mend it" if trained else "Mend it, or give the column to --text or --ignore"
            problem = f"holds {{}}, which is not a finite number. {advice}."
            raise self._fault(column, words.argmax(), problem)
        if trained and trained.medians is None:
            self._check_filled(column, np.isnan(values))
        return values

    def _check_filled(self, column: int, gaps: Flags) -> None:
        if gaps.any():
            problem = "has no value ({}). Fill it in, or remove the row."
            raise self._fault(column, gaps.argmax(), problem)

    def _numbers(self, column: int) -> tuple[Floats, Flags]:
        """Each cell's number or NaN, and whether it is neither a finite number nor a gap."""
        cells = self.cells[column]
        if cells.type != "string":
            if (values := cells.to_numpy()).dtype.kind not in "biuf" and cells.type != "bool":
                problem = "does not hold numbers or text. Give it to --text, --ignore or --label."
                raise self._fault(column, 0, problem)
            values = values.astype(float)
            return values, np.isinf(values)
        self._written.append(column)
        values = _floats(cells)
        if (odd := ~np.isfinite(values)).any():
            words, places = self._words(column)
            odd &= np.array([word.lower() not in MISSING for word in words])[places]
        return values, odd

    def _words(self, column: int) -> tuple[list[str], Ints]:
        """The distinct cells as tidy text, and each row's place among them."""
        cells = self.cells[column].cast(pa.string()).fill_null("").combine_chunks()
        encoded = cells.dictionary_encode()
        words = [unicodedata.normalize("NFC", x.strip()) for x in encoded.dictionary.to_pylist()]
        return words, encoded.indices.to_numpy()

    def _is_text(self, column: int) -> bool:
        """Whether most of its cells, and most of its distinct ones, are words. Ids are an error."""
        if self.cells[column].type != "string":
            return False
        words, places = self._words(column)
        present = np.array([word.lower() not in MISSING for word in words])
        numeric = [number(x) is not None or bool(_QUANTITY.fullmatch(x)) for x in words]
        shares = (np.average(numeric, weights=present * n) for n in (1, np.bincount(places)))
        if max(shares) >= 0.5:
            return False
        count, rows = present.sum(), len(places)
        if 2 * count > rows and (count > FEW_CATEGORIES or count == rows):
            problem = f"looks like an id, with {count} values such as {{}} in {rows} rows."
            advice = "Give it to --id or --ignore, or to --text if they are categories."
            raise self._fault(column, present[places].argmax(), f"{problem} {advice}")
        self._written.remove(column)
        return True

    def _text(self, column: int) -> np.ndarray:
        words, places = self._words(column)
        gaps = MISSING - _CLASS_NAMES
        return np.array([np.nan if x.lower() in gaps else x for x in words], object)[places]

    def _ids(self, column: int) -> list[str]:
        return (
            pc.utf8_trim_whitespace(self.cells[column].cast(pa.string())).fill_null("").to_pylist()
        )

    def _weights(self, column: int) -> Floats:
        values, words = self._numbers(column)
        if (bad := words | ~(values >= 0)).any():
            raise self._fault(column, bad.argmax(), "holds {}, but a weight is a number from 0 up.")
        return values

    def _groups(self, column: int) -> np.ndarray:
        groups = self._text(column)
        self._check_filled(column, groups != groups)
        return groups.astype(str)

    def _labels(self, column: int) -> np.ndarray | None:
        """In text, labels are numbers if all of them are, and else text. So are codes like 007."""
        if self.lines is None:
            gaps = self.cells[column].is_null(nan_is_null=True).to_numpy()
            if self.reading.trained and gaps.all():
                return None
            self._check_filled(column, gaps)
            values = self.cells[column].to_numpy()
            if values.dtype.kind != "f":
                return values if values.dtype.kind in "biu" else values.astype(str)
        else:
            labels, places = self._words(column)
            present = [label for label in labels if label.lower() not in MISSING]
            if self.reading.trained and not present:
                return None
            numeric = all(number(label) is not None for label in present)
            for place, label in enumerate(labels):
                gap = label.lower() in MISSING and (numeric or label.lower() not in _CLASS_NAMES)
                if gap or "\n" in label:
                    problem = f"the label {quoted(label)} {'is missing' if gap else 'spans lines'}."
                    line = self.lines[(places == place).argmax()]
                    raise FileError(self.path, f"{problem} Mend it, or remove the row.", line)
            codes = all(map(str.isdecimal, present)) and any(map(_CODE.fullmatch, present))
            if codes or not numeric or all(label.lower() in TRUTH_VALUES for label in present):
                return np.array(labels)[places]
        values, words = self._numbers(column)
        if words.any():
            raise self._fault(column, words.argmax(), "holds {}, which is not a finite number.")
        return tidy_labels(values)

    def _check_marks(self) -> None:
        """Raise unless all numbers have one decimal mark, and it is clear that a comma is one."""
        columns = [self.cells[column] for column in self._written]
        cells = pa.chunked_array([part for each in columns for part in each.chunks], pa.string())
        commas = pc.match_substring(cells, ",")
        if not (self.reading.decimal_comma or pc.any(commas).as_py()):
            return
        comma, point = self._first(commas), self._first(pc.match_substring(cells, "."))
        advice = "--decimal-comma, or save the numbers without grouping."
        if point and comma:
            column, row = point
            where = f"line {self.lines[row]}" if self.lines else f"row {row + 1}"
            other = quoted(self.cells[column][row])
            problem = f"has a comma in {{}}, but {where} has a point, in {other}."
            raise self._fault(*comma, f"{problem} Write all numbers alike.")
        if point:
            raise self._fault(*point, f"has a point in {{}}. Leave out {advice}")
        clear = any(_DECIMAL_COMMA.search(str(cell)) for cell in cells.filter(commas))
        if comma and not (self.reading.decimal_comma or clear):
            problem = "has a comma in {}, which may mark decimals or thousands."
            raise self._fault(*comma, f"{problem} Pass {advice}")

    def _first(self, flags: pa.ChunkedArray) -> tuple[int, int] | None:
        """The column and row of the first flag, where they run down each of `_written` in turn."""
        if not pc.any(flags).as_py():
            return None
        by_row = flags.fill_null(False).to_numpy().reshape(len(self._written), -1).T
        row, place = divmod(int(by_row.argmax()), len(self._written))
        return self._written[place], row


def _floats(cells: pa.ChunkedArray) -> Floats:
    """Each cell's number, or NaN if it has none."""
    with contextlib.suppress(pa.ArrowInvalid):
        cells[:10].cast(pa.float64())  # a cast that fails is slow, so let it fail on a few
        return cells.cast(pa.float64()).to_numpy()
    cells = pc.ascii_trim_whitespace(pc.replace_substring(cells.fill_null(""), ",", "."))
    plain = pc.match_substring_regex(cells, _PLAIN_NUMBER)
    values = pc.if_else(plain, cells, "0").cast(pa.float64()).to_numpy().copy()
    others = cells.filter(pc.invert(plain)).combine_chunks().dictionary_encode()
    numbers = np.array([number(cell) for cell in others.dictionary.to_pylist()], float)
    values[~plain.to_numpy()] = numbers[others.indices.to_numpy()]
    return values
