"""Tables exported by spreadsheet applications, and resolution of their image cells."""

import csv
import io

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterview import CounterviewError
from counterview.evaluation.datasets.source import DatasetSource
from counterview.evaluation.datasets.table_reader import Row, read_rows
from helpers.dataset_files import PNG_BASE64, PNG_BYTES

HEADER = ["image", "question", "size (w, h, d)"]
ROWS = [["a.png", "Is the café’s sign “€5”, or not?", "1,2,3"], ["b.png", '"Stop" is on\ntwo lines?', "@4"]]
TITLE_ROWS = [["Photos, March; for review"], ["Image"], []]


def format_csv(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("title", [[], TITLE_ROWS])
@pytest.mark.parametrize(
    ("suffix", "delimiter", "encoding"),
    [
        ("csv", ",", "utf-8"),
        ("csv", ";", "utf-8-sig"),
        ("csv", ";", "cp1252"),
        ("txt", "\t", "utf-16"),
        ("tsv", "\t", "utf-8"),
        ("xlsx", None, None),
    ],
)
def test_each_export_format_gives_the_same_rows(title, suffix, delimiter, encoding, tmp_path):
    path, lines = tmp_path / f"q.{suffix}", [*title, HEADER, *ROWS]
    if delimiter:
        path.write_bytes(format_csv(lines, delimiter).encode(encoding))
    else:
        workbook = openpyxl.Workbook()
        workbook.active.append(["About this file"])
        sheet = workbook.create_sheet()
        for line in lines:
            sheet.append(line)
        workbook.save(path)
    expected = [(len(title) + n, dict(zip(HEADER, row)), "") for n, row in enumerate(ROWS, 2)]
    assert [(row.number, row.cells, row.parse_error) for row in read_rows(path)] == expected


@pytest.mark.parametrize(
    ("name", "data"), [("q.csv", "image,question\na.png,Какого цвета?".encode("cp1251")), ("q.xlsx", b"image,question")]
)
def test_unsupported_encoding_and_corrupt_workbook_are_rejected(name, data, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(CounterviewError, match=name):
        list(read_rows(tmp_path / name))


@pytest.mark.parametrize("last_cell", ["Why?", 'Is it 5"', '"Two\nlines, quoted"', '"Stop" is red?', '"Stop" or "Go"'])
@pytest.mark.parametrize(("suffix", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_unclosed_quote_affects_only_its_row(last_cell, suffix, delimiter, tmp_path):
    rows = [["image", "question"], ["a.png", '"What is'], ["b.png", "Who?"], ["c.png", last_cell], ["d.png", "When?"]]
    (path := tmp_path / f"q.{suffix}").write_text("".join(delimiter.join(row) + "\n" for row in rows))
    first, *others = read_rows(path)
    assert (first.cells["question"], bool(first.parse_error)) == ('"What is', suffix == "csv")
    assert [row.need("question") for row in others] == [
        "Who?",
        last_cell.strip('"') if "\n" in last_cell else last_cell,
        "When?",
    ]


@given(
    st.lists(st.lists(st.text('ab ,;"\t\né这', min_size=1).filter(str.strip), min_size=2, max_size=2)), st.booleans()
)
def test_valid_csv_round_trips(tmp_path_factory, rows, semicolons):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(format_csv([HEADER[:2], *rows], ",;"[semicolons]).encode())
    assert [list(row.cells.values()) for row in read_rows(path)] == rows


def test_absolute_paths_from_another_machine(tmp_path):
    (tmp_path / "cats").mkdir()
    for name in ("a.png", "cats/a.png"):
        (tmp_path / name).touch()
    source = DatasetSource(tmp_path, image_directory=tmp_path)
    assert (
        source.resolve_image_path(r"C:\photos\a.png")
        == source.resolve_image_path("c:/Photos/a.png")
        == tmp_path / "a.png"
    )
    assert source.resolve_image_path("/gone/cats/a.png") == tmp_path / "cats" / "a.png"
    with pytest.raises(CounterviewError, match="both resolve to"):
        source.resolve_image_path(r"C:\photos\dogs\a.png")
    with pytest.raises(CounterviewError, match="--images"):
        DatasetSource(tmp_path).resolve_image_path(r"C:\photos\a.png")


@pytest.mark.parametrize(
    "name",
    [
        "0123456789abcdef" * 8,
        "Z" * 67,
        f"{'a' * 40}/{'b' * 40}",
        "data:" + "x" * 70,
        "['a'] copy.png",
        " a.png",
        "a\\b.png",
    ],
    ids=["valid base64", "invalid base64", "subdirectory", "data prefix", "list prefix", "space", "backslash"],
)
def test_cell_that_names_an_existing_file_is_that_file(name, tmp_path):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_bytes(PNG_BYTES)
    source = DatasetSource(tmp_path)
    for cell in (name, str(path), [name], str([name]), {"path": name}):
        assert source.images(Row({"image": cell}, tmp_path / "q.jsonl", 1)) == (path,)


def test_long_hash_name_is_relocated_and_base64_is_still_decoded(tmp_path):
    (path := tmp_path / ("ab" * 64)).write_bytes(PNG_BYTES)
    source = DatasetSource(tmp_path, image_directory=tmp_path)
    relocated, embedded = source.images(Row({"image": [f"/other/{path.name}", PNG_BASE64]}, tmp_path / "q.jsonl", 1))
    assert relocated == path
    assert source.is_embedded(embedded)
    assert embedded.read_bytes() == PNG_BYTES
