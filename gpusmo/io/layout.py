"""A data set as read from a file, and which of a table's columns play which part."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpusmo.io.basics import FileError, PathLike, quoted

# What pandas and R call an unnamed column of row names, once they have read it as a column.
ROW_NAMES = re.compile(r"Unnamed: 0(\.\d+)*|\.\.\.1|__index_level_\d+__")


@dataclass(frozen=True)
class Layout:
    """How a training file was laid out. A model keeps it, to read other files the same way."""

    width: int
    names: list[str] | None = None  # of the features
    label_name: str | None = None
    label_position: int | None = None  # among the features and the label; None means last
    first_index: int | None = None  # of LIBSVM text: 0 or 1
    ignored: int | None = None  # how many columns were left out on request
    id_name: str | None = None
    id_position: int | None = None  # among the features, the label and the id
    text: list[int] | None = None  # which features are text
    medians: Any = None  # an array over a table's features, to fill gaps; NaN for an empty one
    labels: list[int] | None = None  # of a multi-label file: what each column of y stands for

    @property
    def index_base(self) -> int:
        """The number of the first feature, in LIBSVM's files."""
        return int(self.first_index != 0)


@dataclass(frozen=True)
class Dataset:
    X: Any  # a CSR matrix or an array. A table's has NaN for gaps, and objects if it has text
    y: np.ndarray | None
    layout: Layout
    from_table: bool = False
    ids: list[str] | None = None
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None
    serials: np.ndarray | None = None  # of a precomputed kernel: each row's column in the file


@dataclass(frozen=True)
class Reading:
    """How to read a file. With the `trained` layout it is for prediction, and may lack labels."""

    label: str | None = None  # a column's name, or its number from 1
    no_label: bool = False
    id: str | None = None
    sample_weight: str | None = None
    groups: str | None = None
    ignore: Sequence[str] = ()
    text: Sequence[str] = ()
    header: bool | None = None
    separator: str | None = None
    decimal_comma: bool = False
    encoding: str = "utf-8-sig"
    trained: Layout | None = None

    @property
    def needs_labels(self) -> bool:
        return not (self.trained or self.no_label)

    @property
    def roles(self) -> tuple[str | None, ...]:
        return self.label, self.id, self.sample_weight, self.groups

    @property
    def columns(self) -> list[str]:
        """Every column that an option names."""
        return [key for key in (*self.roles, *self.ignore, *self.text) if key is not None]


class Columns(NamedTuple):
    features: list[int]  # their positions in the table, in the model's order
    text: set[int]  # those of them that are known to be text
    roles: tuple[int | None, ...]  # the label, the id, the weights and the groups
    layout: Layout


def choose_columns(
    path: PathLike, count: int, names: list[str] | None, reading: Reading, index: Sequence[str] = ()
) -> Columns:
    """Which of a table's columns are the features, and which play the other parts.

    Row names, which include the columns of pandas' `index`, are left out unless they are asked for.
    """
    trained, find = reading.trained, partial(_find, path, count, names)
    label, id, *others = (None if key is None else find(key) for key in reading.roles)
    if label is not None and label in (id, others[0]):
        raise FileError(path, "the column of labels cannot be the id or the weights too.")
    asked = {*map(find, reading.ignore), *others} - {None, id}
    needed = {*(trained.names or ()), trained.label_name} if trained else set()
    ignored = asked | {id}
    for column, name in enumerate(names or ()):
        unnamed = (column, name) == (0, "") or ROW_NAMES.fullmatch(name)
        if (unnamed or name in index) and name not in needed:
            ignored.add(column)
    columns = [column for column in range(count) if column not in ignored or column == label]
    if names:
        for name, times in Counter(names[column] for column in columns).items():
            if times > 1:
                raise FileError(path, f"{times} columns are named {quoted(name)}. Rename them.")
    if trained:
        if id is None and names and trained.id_name is not None:
            (id,) = _matches(path, [trained.id_name], dict(enumerate(names)))
            columns = [column for column in columns if column != id]
        if names and trained.names:
            features, label = _by_name(path, {i: names[i] for i in columns}, label, trained)
        else:
            features, label, id = _by_position(path, columns, label, id, reading, trained)
        return Columns(
            features, {features[i] for i in trained.text or ()}, (label, id, *others), trained
        )

    if label is None and columns and not reading.no_label:
        label = columns[-1]
    if not (features := [column for column in columns if column != label]):
        raise FileError(path, "it needs a column of features beside the column of labels.")
    layout = Layout(
        width=len(features),
        names=[names[column] for column in features] if names else None,
        label_name=names[label] if names and label is not None else None,
        label_position=None if label is None else columns.index(label),
        ignored=len(asked) or None,
        id_name=names[id] if names and id is not None else None,
        id_position=None if id is None else sum(column < id for column in columns),
    )
    return Columns(features, set(map(find, reading.text)), (label, id, *others), layout)


def _by_name(
    path: PathLike, names: dict[int, str], label: int | None, trained: Layout
) -> tuple[list[int], int | None]:
    """The features and the label of a file to predict."""
    wanted = trained.names or []
    *features, named_label = _matches(path, [*wanted, trained.label_name], names)
    if missing := [name for name, column in zip(wanted, features, strict=True) if column is None]:
        raise FileError(path, f"the model needs the missing column(s) {_listed(missing)}.")
    if trained.label_name is None and names.keys() - features == {max(names)}:
        named_label = max(names)
    return features, named_label if label is None else label


def _matches(path: PathLike, wanted: list[Any], names: dict[int, str]) -> list[Any]:
    """Each wanted name's column, or None. Letter case is passed over where that leaves no doubt."""
    exact, folded = {name: column for column, name in names.items()}, defaultdict(list)
    for name in exact.keys() - wanted:
        folded[name.casefold()].append(name)
    rest = [name for name in wanted if name is not None and name not in exact]
    rivals = Counter(map(str.casefold, rest))
    for name in rest:
        found = sorted(folded[name.casefold()])
        if len(found) * rivals[name.casefold()] > 1:
            problem = f"the model's column {quoted(name)} may or may not be {_listed(found)}."
            raise FileError(path, f"{problem} Give the names the letter case of the training file.")
        if found:
            exact[name] = exact[found[0]]
    return [exact.get(name) for name in wanted]


def _by_position(
    path: PathLike, columns: list[int], label: Any, id: Any, reading: Reading, trained: Layout
) -> tuple[list[int], int | None, int | None]:
    """The features, the label and the id of a file to predict. Others keep their order."""
    extra, unclear = len(columns) - trained.width, trained.ignored and not reading.ignore
    if unclear and extra > 0 and label is None:
        problem = f"the model left columns out, so the {len(columns)} columns are unclear."
        raise FileError(path, f"{problem} Pass --ignore again, or name the labels with --label.")
    if (
        trained.id_position is not None
        and id is None
        and extra > (label is not None)
        and not unclear
    ):
        dropped = trained.label_position is not None and extra == 1
        if dropped and not reading.no_label:
            problem = "the one column beside the features may be the id or the label."
            raise FileError(path, f"{problem} Pass --no-label, or name the labels with --label.")
        id = columns.pop(
            trained.id_position - (dropped and trained.id_position > (trained.label_position or 0))
        )
    if label is None and columns and not (reading.no_label or len(columns) == trained.width):
        known = trained.label_position is not None and len(columns) == trained.width + 1
        label = columns[trained.label_position or 0] if known else columns[-1]
    features = [column for column in columns if column != label]
    if len(features) != trained.width:
        problem = f"it has {len(columns)} columns, but the model takes {trained.width} features"
        raise FileError(path, f"{problem} and an optional label. Drop others with --ignore.")
    return features, label, id


def tidy_labels(labels: np.ndarray) -> np.ndarray:
    """Labels that are all whole numbers become integers."""
    whole = labels.dtype.kind == "f" and np.all((labels == labels.round()) & (abs(labels) < 2**53))
    return labels.astype(np.int64) if whole else labels


def _find(path: PathLike, count: int, names: list[str] | None, key: str) -> int:
    if names and key in names:
        return names.index(key)
    if key.isdecimal() and 1 <= int(key) <= count:
        return int(key) - 1
    choices = f"one of {_listed(names)}, or " if names else ""
    problem = f"there is no column {quoted(key)}. Give {choices}a number from 1 to {count}."
    raise FileError(path, problem)


def _listed(names: list[str]) -> str:
    return ", ".join(map(quoted, names[:8])) + (", ..." if len(names) > 8 else "")
