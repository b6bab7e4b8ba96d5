import bz2
import contextlib
import gzip
import io
import zipfile
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from gpusmo.io.basics import FileError
from gpusmo.io.data import read_data
from gpusmo.io.layout import Layout, Reading
from tests.io.samples import mutations

X = [[1.5, -2.0], [0.25, 40.0], [3.0, 0.0]]
CSV = "a,b,kind\n1.5,-2,cat\n0.25,40,wild dog\n3,0,cat\n"
LABELS = ["cat", "wild dog", "cat"]
SPARSE = "1 1:1.5 2:-2\n-1 1:0.25 2:40\n1 1:3\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_data(tmp_path / name, Reading(**settings))

    return read


def values(data):
    return (data.X.toarray() if sp.issparse(data.X) else data.X).tolist()


SPELLINGS = {
    "clean": CSV,
    "semicolons": CSV.replace(",", ";"),
    "tabs": CSV.replace(",", "\t"),
    "bars": CSV.replace(",", "|"),
    "padded": CSV.replace(",", " , "),
    "aligned": 'a     b   kind\n  1.5  -2  cat\n  0.25 40  "wild dog"\n  3    0   cat\n',
    "decimal commas": CSV.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'a,b,kind\n"1,5",-2,cat\n"0,25",40,"wild dog"\n3,0,cat',
    "byte-order mark and CRLF": "\ufeff" + CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "empty rows": "\n" + CSV.replace("\n", "\n\n,,\n"),
    "title": "Survey 2024\n\n" + CSV,
    "title from a spreadsheet": "Survey,,\n,,\n" + CSV,
    "trailing separators": CSV.replace("\n", ",\n"),
    "row names": ",a,b,kind\n0,1.5,-2,cat\n1,0.25,40,wild dog\n2,3,0,cat\n",
    "row names twice": ",Unnamed: 0,a,b,kind\n0,0,1.5,-2,cat\n1,1,.25,40,wild dog\n2,2,3,0,cat",
    "R's write.table": '"a" "b" "kind"\n"1" 1.5 -2 "cat"\n"2" 0.25 40 "wild dog"\n"3" 3 0 "cat"\n',
    "Excel's sep line": "sep=;\n" + CSV.replace(",", ";"),
    "minus sign": CSV.replace("-", "−"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_table_reads_the_same_however_it_was_saved(read, spelling):
    data = read(SPELLINGS[spelling])
    assert (values(data), data.y.tolist()) == (X, LABELS)
    assert data.layout == Layout(2, ["a", "b"], "kind", 2)


@pytest.mark.parametrize(
    "content",
    [
        "1.5,-2,1\n0.25,40,0\n3,0,1\n",
        "1,5;-2;1\n0,25;40;0\n3;0;1\n",
        "1.5 -2 1.0\n.25 4e1 0.0\n3 0 1.0",
    ],
)
def test_a_table_needs_no_header(read, content):
    data = read(content, "data.txt")
    assert (values(data), data.layout.names) == (X, None)
    assert data.y.tolist() == [1, 0, 1] and data.y.dtype == np.int64


def test_true_and_false_are_numbers_as_features_and_words_as_labels(read):
    data = read("a,b,y\nTrue,1,True\nFALSE,2,False\n")
    assert (values(data), data.y.tolist()) == ([[1, 1], [0, 2]], ["True", "False"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        ("a,b,y\n", "no rows"),
        ("y\n1\n0\n", "column of features"),
        ("a,b,y\n1,2,0\n\n3,x,1\n5,,1\n", "line 4: column 'b' holds 'x'.* --text"),
        ("a,b,y\n1,2,0\n3,inf,1\n", "line 3: column 'b' holds 'inf'"),
        ("a,b,y\n1,2,0\n3,x,1\n5,6,0\n", "line 3: column 'b' holds 'x'"),
        ("a,b,y\n1,2,0\n3,4\n5,6,1\n", "line 3: 2 cells where other rows have 3"),
        ("a,b,y\n1,2,0\n3,4,5,1\n5,6,1\n7,8,0\n", "line 3: 4 cells"),
        ("1,2\n1,2,0\n5,6,1\n", "line 1: 2 cells"),
        ("a,b,y\n1,2,0\n3,4,NA\n", "line 3: the label 'NA' is missing"),
        ('a,b,y\n1,2,"x\n3,4,y\n5,6,y\n', "line 2: .* quotation marks"),
        ('a,b,y\n1,2,"x\n3,4,y"\n5,6,y\n', "line 2: .* spans lines"),
        ("a;b;y\n1,234;2;0\n3;4;1\n", "line 2: .* decimals or thousands"),
        ("a;b;y\n1,5;2;0\n1.234;4;1\n", "line 2: .* comma in '1,5', but line 3 has a point"),
        ('a,b,y\n1,"x,0\n2,"z",1\n3,z,1\n', "line 2: .* quotation marks"),
        ("% Iris\n@RELATION iris\n@ATTRIBUTE a REAL\n@DATA\n1,2,x\n", "ARFF format"),
        ("1,x,0\n3,4,1\n5,6,0\n", "line 1: .* --header"),
        ("400,402,class\n" + "1,2,class A\n3,4,class B\n" * 2, "line 1: .* --header"),
        ("1,2,\n3,4,\n", "line 1: the last column is empty.* --label 2"),
        ("a,b,y\n1,2,0\n3,4,0\n2024_01,5,1\n", "line 4: column 'a' holds '2024_01'"),
        ("a,y\n1,cat\n2,?\n3,dog\n", "line 3: the label '.' is missing"),
        ("a;y\n" + "1,5;0\n" * 9 + "1.234;1\n", "line 2: .* line 11 has a point"),
        ("a,y,\n" + "1,0,\n" * 9 + "1,0,7\n", "line 11: 3 cells"),
        ("0,1,2\n1.5,2.5,1\n3.5,4.5,0\n", "line 1: .* --header"),
        ("400,402,class\n" + "1,2,x\n3,4,y\n" * 20, "line 1: .* --header"),
        ("a,a,y\n1,2,0\n", "2 columns are named 'a'"),
        (CSV.encode("utf-16"), "--encoding"),
    ],
)
def test_a_table_that_could_be_misread_is_refused_with_its_line(read, content, message):
    with pytest.raises(FileError, match=message):
        read(content)


def test_options_settle_what_is_ambiguous(read):
    assert values(read("a;y\n1,234;0\n", decimal_comma=True)) == [[1.234]]
    assert values(read("0,1,2\n5,6,1\n", header=True)) == [[5, 6]]
    assert values(read("0,1,2\n5,6,1\n", header=False)) == [[0, 1], [5, 6]]
    assert values(read(CSV.encode("utf-16"), encoding="utf-16")) == X
    assert values(read(CSV.replace(",", "~"), separator="~")) == X
    assert read("1,2\n3,4\n", no_label=True).y is None
    assert values(read("1,2,\n3,4,\n", label="2")) == [[1], [3]]
    with pytest.raises(FileError, match=r"line 2: .* point in '1\.234'"):
        read("a;y\n1.234;0\n", decimal_comma=True)


@pytest.mark.parametrize(
    ("written", "labels"),
    [
        ("1.0|+1|-1", [1, 1, -1]),
        ("007|7|10", ["007", "7", "10"]),
        ("1_1|11|1_2", ["1_1", "11", "1_2"]),
        ("90071992547409921|90071992547409922", ["90071992547409921", "90071992547409922"]),
        ("caf\u00e9|cafe\u0301", ["café", "café"]),
        ("none|-|=SUM(A1)", ["none", "-", "=SUM(A1)"]),
        ("jazz|rock 'n' roll|jazz", ["jazz", "rock 'n' roll", "jazz"]),
        ("a|b;c|a", ["a", "b;c", "a"]),
    ],
)
def test_labels_are_one_class_only_if_they_mean_the_same(read, written, labels):
    rows = "".join(f"1,2,{label}\n" for label in written.split("|"))
    assert read("a,b,y\n" + rows).y.tolist() == labels


def test_marks_in_labels_survive_decimal_commas(read):
    data = read("a;y\n1,5;St. Ives, UK\n2,5;v1.0\n")
    assert (values(data), data.y.tolist()) == ([[1.5], [2.5]], ["St. Ives, UK", "v1.0"])


def test_the_models_names_reveal_a_header_of_numbers(read):
    trained = read("400,402,y\n1,2,0\n3,4,1\n").layout
    assert values(read("402,400\n6,5\n", trained=trained)) == [[5, 6]]


def test_an_ignored_column_is_not_taken_for_a_feature_in_prediction(read):
    trained = read("101,1,2,0\n102,3,4,1\n", ignore=["1"]).layout
    with pytest.raises(FileError, match="Pass --ignore again"):
        read("103,5,6\n", trained=trained)
    assert values(read("103,5,6\n", trained=trained, ignore=["1"])) == [[5, 6]]
    assert values(read("5,6\n", trained=trained)) == [[5, 6]]


@pytest.mark.parametrize(("label", "ignored"), [("y", "id"), ("2", "1")])
def test_columns_are_picked_by_name_or_number(read, label, ignored):
    data = read("id,y,a\nr1,0,5\nr2,1,6\n", label=label, ignore=[ignored])
    assert (values(data), data.y.tolist()) == ([[5], [6]], [0, 1])
    with pytest.raises(FileError, match="no column 'z'. Give one of 'a', 'b', 'kind'"):  # noqa: RUF043
        read(CSV, label="z")


def test_prediction_matches_columns_by_name_or_else_by_position(read):
    trained = read("y,a,b\n0,1,2\n1,3,4\n", label="y").layout
    for content, labels in [
        ("note,b,y,a\nhi,6,1,5\n", [1]),
        ("b,a\n6,5\n", None),
        ("a,b,y\n5,6,\n", None),
        ("1,5,6\n", [1]),
        ("5,6\n", None),
    ]:
        data = read(content, trained=trained)
        assert values(data) == [[5, 6]]
        assert labels == (None if data.y is None else data.y.tolist())
    with pytest.raises(FileError, match=r"missing column\(s\) 'b'"):
        read("a,c,y\n1,2,0\n", trained=trained)
    with pytest.raises(FileError, match="4 columns, but the model takes 2"):
        read("5,6,7,8\n", trained=trained)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data", SPARSE),
        ("data.txt", "\ufeff# a comment\n\n" + SPARSE.replace("\n", " # why: x\r\n")),
        ("data.gz", gzip.compress(SPARSE.encode())),
        ("data.bz2", bz2.compress(SPARSE.encode())),
        ("from-zero", SPARSE.replace(" 1:", " 0:").replace(" 2:", " 1:")),
        ("data.csv.gz", gzip.compress(b"1.5,-2,1\n0.25,40,-1\n3,0,1\n")),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_libsvm_text_and_compressed_files(read, name, content):
    data = read(content, name)
    assert (values(data), data.y.tolist()) == (X, [1, -1, 1])


def test_a_libsvm_test_file_keeps_the_numbering_of_the_training_file(read):
    from_one, from_zero = Layout(3, first_index=1), Layout(3, first_index=0)
    assert values(read("1 2:5\n", "t", trained=from_one)) == [[0, 5, 0]]
    assert values(read("1 2:5\n", "t", trained=from_zero)) == [[0, 0, 5]]
    assert values(read("1 4:5\n", "t", trained=from_one)) == [[0, 0, 0, 5]]
    assert read("1:1 2:5\n", "t", trained=from_one).y is None
    with pytest.raises(FileError, match="line 2: it has the index 0"):
        read("1 1:1\n1 0:5\n", "t", trained=from_one)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 2:1 1:1", "sorted"),
        ("1 1:1,5", "1,5"),
        ("cat 1:1", "cat"),
        ("1 1:nan", "feature 1 is nan"),
        ("1:1 2:1", "label is missing"),
        ("1 2000000000:1", "2,000,000,000 is past the limit"),
        ("1 99999999999:1", "too large"),
    ],
)
def test_a_bad_libsvm_line_is_named(read, line, message):
    with pytest.raises(FileError, match=f"line 5: .*{message}"):
        read(f"{SPARSE}\n{line}\n", "data")


def test_a_truncated_archive_is_refused(read):
    with pytest.raises(FileError, match="cut short"):
        read(gzip.compress(SPARSE.encode())[:-10], "data.gz")


def npz(**arrays):
    np.savez_compressed(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def test_npz_holds_dense_or_sparse_rows(read):
    csr = sp.csr_array(X)
    parts = {"data": csr.data, "indices": csr.indices, "indptr": csr.indptr, "shape": csr.shape}
    for arrays in ({"X": X}, parts):
        data = read(npz(y=LABELS, **arrays), "data.npz")
        assert (values(data), data.y.tolist()) == (X, LABELS)
    for arrays, message in [
        ({"X": X}, "needs the arrays"),
        ({"X": X, "y": [1]}, "3 rows"),
        ({"X": [[np.nan]], "y": [1]}, "NaN"),
        ({"X": X, "y": np.array(LABELS, object)}, "pickled"),
        (parts | {"y": LABELS, "indices": csr.indices + 5}, "not valid"),
        (parts | {"y": LABELS, "format": "csc"}, "not CSR"),
        (parts | {"y": LABELS, "shape": [3, 2 * 10**9]}, "past the limit"),
    ]:
        with pytest.raises(FileError, match=message):
            read(npz(**arrays), "data.npz")


def test_an_array_that_claims_terabytes_is_refused_before_it_is_allocated(read):
    with (
        zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive,
        archive.open("X.npy", "w") as file,
    ):
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(FileError, match="claims the shape"):
        read(buffer.getvalue(), "data.npz")


def test_parquet(read):
    frame = pd.DataFrame(X, columns=["a", "b"], index=[5, 9, 7]).assign(kind=LABELS)
    for table in (frame, frame.astype({"kind": "category", "b": int})):
        data = read(table.to_parquet(), "data[1].parquet")
        assert (values(data), data.y.tolist(), data.layout.names) == (X, LABELS, ["a", "b"])
    named = frame.rename_axis("id").to_parquet()
    assert read(named, "data.parquet").layout == Layout(2, ["a", "b"], "kind", 2)
    assert read(named, "data.parquet", label="id", ignore=["kind"]).y.tolist() == [5, 9, 7]
    odd = frame.set_axis(['say "a", b', "x.y", "kind"], axis=1)
    assert read(odd.to_parquet(), "data.parquet").layout.names == ['say "a", b', "x.y"]
    with pytest.raises(FileError, match="row 2, column 'b' holds 'inf'"):
        read(frame.assign(b=[1, np.inf, 2]).to_parquet(), "data.parquet")
    with pytest.raises(FileError, match="row 3, column 'kind' has no value"):
        read(frame.assign(kind=["x", "y", None]).to_parquet(), "data.parquet")
    with pytest.raises(FileError, match="'b' does not hold numbers or text"):
        read(frame.assign(b=pd.Timestamp("2024-01-01")).to_parquet(), "data.parquet")
    with pytest.raises(FileError, match="not a readable Parquet"):
        read(frame.to_parquet()[:-9], "data.parquet")


@pytest.mark.parametrize("count", [400, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("trained", [None, Layout(2, ["a", "b"], "kind", 2)])
@pytest.mark.parametrize(
    "content", [CSV, SPELLINGS["decimal commas"], SPARSE], ids=["csv", ";", "svm"]
)
def test_a_damaged_file_gives_usable_rows_or_a_file_error(read, content, trained, count):
    accepted = 0
    for damaged in mutations(content.encode(), count):
        with contextlib.suppress(FileError):
            data = read(damaged, "data", trained=trained)
            numbers = np.delete(np.array(values(data), object), data.layout.text or [], axis=1)
            odd = np.isinf if data.from_table and not trained else lambda x: ~np.isfinite(x)
            assert not odd(numbers.astype(float)).any()
            assert 0 < data.X.shape[0] == (data.X.shape[0] if data.y is None else len(data.y))
            accepted += 1
    assert 0 < accepted < count


LONG = "note,a,b,kind\n" + "x,1.5,-2,cat\n" * 300


@pytest.mark.parametrize(
    "row",
    [
        "x,3,4,dog\n",
        '"two\nlines, and ""quotes""",3,4,dog\n',
        '5" pipe,3,4,dog\n',
        'x, "3", 4 ,dog,,\n',
        '\n"","","",""\n,\nx,+3,4e0,dog',
    ],
)
def test_an_odd_row_below_the_head_reads_as_a_plain_one(read, row):
    data = read(LONG + row, ignore=["note"])
    assert values(data) == [[1.5, -2]] * 300 + [[3, 4]] and data.y[-2:].tolist() == ["cat", "dog"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("\n\nx,3,oops,dog\n", "line 304: column 'b' holds 'oops'"),
        ('"two\nlines",3,4,dog\nx,3x,4,dog\n', "line 304: column 'a' holds '3x'"),
        ("x,3,4,dog\nx,3,4\n", "line 303: 3 cells where other rows have 4"),
        ("x,3,4,?\n", "line 302: the label '.' is missing"),
        ('x,3,4,"wild', "line 302: .* quotation marks"),
        ('"open,3,4,dog\nx,3,4,dog\n', "line 302: .* quotation marks"),
        ('x,"3,5",4,dog\n', "line 302: .* comma in '3,5', but line 2 has a point"),
    ],
)
def test_a_fault_below_the_head_is_named_with_its_line(read, rows, message):
    with pytest.raises(FileError, match=message):
        read(LONG + rows, ignore=["note"])


def test_a_wide_table_of_several_blocks_keeps_every_digit(read, monkeypatch):
    monkeypatch.setattr("gpusmo.io.delimited.BLOCK_BYTES", 2**17)
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 1500))).add_prefix("c")
    data = read(frame.to_csv(index=False))
    assert np.array_equal(np.c_[data.X, data.y], frame) and data.layout.label_name == "c1499"


def test_parquets_decimals_and_truth_values_are_numbers(read):
    frame = pd.DataFrame(
        {"a": [Decimal("0.3"), Decimal("2.5")], "b": [True, False], "y": ["1", "2"]}
    )
    data = read(frame.to_parquet(), "data.parquet")
    assert (values(data), data.y.tolist()) == ([[0.3, 1], [2.5, 0]], ["1", "2"])
