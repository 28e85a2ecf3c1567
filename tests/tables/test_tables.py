import csv
import io
import os
import subprocess
import sys
import tracemalloc
import zipfile
from datetime import date, datetime, time, timedelta

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phacobox.errors import InputError
from phacobox.tables import CaseLookup, generate_csv_chunks, parse_number, parse_table, reader, xlsx

NAMES = ["José", "रीना", "Иванов", "山田太郎", "Nguyễn Thị", "محمد", "김", "Łukasz", "Ö", "µ°", "a"]


def parse(text, required=("step", "start_s"), aliases=None):
    content = text if isinstance(text, bytes) else text.encode()
    return parse_table(content, "t.csv", required, aliases)


def format_csv(header, rows):
    return "".join(generate_csv_chunks(header, [((), rows)]))


def make_xlsx(**sheets):
    book = openpyxl.Workbook()
    for title, cells in sheets.items():
        sheet = book.create_sheet(title)
        for reference, value in cells.items():
            sheet[reference] = value
    book.save(content := io.BytesIO())
    return content.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        "step,start_s\nphaco,1.5\nwounds,-20\n",
        "\ufeffSTEP;Start (s)\r\nphaco;1,5\r\n;\r\n\r\nwounds;−20",
        "sep=;\nSteps, of a case\n\n step ; start s ;\nphaco ; 1.5 ;\nwounds;-20;\n",
        "start_s\tstep\r1,5\tphaco\r-2E1\twounds\r",
        'step,start_s\nphaco, "1,5"\nstep,start_s\nwounds,-20,,\n',
        make_xlsx(
            notes={"A1": "Read me"},
            data={"A1": "Title", "B3": "Step", "C3": "start_s", "B4": "phaco", "C4": 1.5}
            | {"B6": "wounds", "C6": "-20", "F6": "an aside"},
        ),
    ],
    ids=range(6),
)
def test_format_variants_give_the_same_rows(text):
    rows = [(row.text("step"), row.number("start_s")) for row in parse(text).rows]
    assert rows == [("phaco", 1.5), ("wounds", -20)]


def test_errors_give_the_row_and_heading_that_the_user_sees():
    saved = make_xlsx(data={"B3": "Step", "C3": "Begin", "B5": "phaco", "C5": "soon"})
    for content in ("Title\n\nStep,Begin\n\nphaco,soon\n", saved):
        with pytest.raises(InputError, match=r"t.csv, row 5, column Begin: 'soon' is not a number"):
            parse(content, aliases={"start_s": ["begin"]}).rows[0].number("start_s")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no header row with the columns step, start_s"),
        ("step,end_s\nphaco,1\n", "no column start_s"),
        ("step,start_s,Start S\nphaco,1,2\n", "more than one column"),
        ("step,start_s\nphaco,1,5\n", "row 2: more cells"),
        ('step,start_s\n"phaco,1\nwounds,2\n', "row 2: .*quotation"),
        ("step,start_s\nphaco\n", "row 2, column start_s: no value"),
        (("step,start_s\n" + "Иванов Петр" + ",1\n").encode("cp1251"), "not UTF-8"),
        ('step,start_s\nphaco,"1,234"\nwounds,2.5\n', "ambiguous"),
        ("step;start_s\nphaco;1.234\nwounds;2,5\n", "ambiguous"),
        (b"PK\x03\x04 cut short", "not a readable XLSX"),
        (
            make_xlsx(a={"A1": "step", "B1": "start_s"}, b={"A1": "step", "B1": "start_s"}),
            "keep one",
        ),
        (
            make_xlsx(a={"A1": "step", "B1": "start_s", "XFD1048576": 1}),
            "limit of 20,000,000 cells",
        ),
    ],
    ids=range(12),
)
def test_unreadable_table_is_rejected_with_its_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        parse(text).rows[0].number("start_s")


@pytest.mark.parametrize(
    "text", ["step;start_s\na;1,234\n", "step;start_s\na;1.234\nb;0.5\n", "step,start_s\na,1.234"]
)
def test_decimal_mark_is_inferred_from_the_table(text):
    assert parse(text).rows[0].number("start_s") == 1.234


@pytest.mark.parametrize("text", ["1,234.5", "1.234,5", "1 234,5", "1'234.5", "+1234,50"])
def test_thousands_may_be_grouped(text):
    assert parse_number(text) == 1234.5


def test_full_width_characters_are_read_as_plain_ones():
    assert parse("\uff58\n\uff11\uff0e\uff15", ["x"]).rows[0].number("x") == 1.5


@pytest.mark.parametrize(
    "text", ["10²", "nan", "inf", "1e999", "1_0", "1,2,3", "1.2.3", "-", "2 5"]
)
def test_invalid_numbers_are_rejected(text):
    with pytest.raises(ValueError, match="not a number"):
        parse_number(text)


def parse_first_date(*texts):
    return parse(format_csv(["day"], [[text] for text in texts]), ["day"]).rows[0].date("day")


@pytest.mark.parametrize(
    "texts",
    [
        ["2024-02-01T10:30:00Z"],
        ["2024/2/1"],
        ["20240201"],
        ["01.02.2024 10:30"],
        ["1-Feb-24"],
        ["01.02.24"],
        ["2/1/24", "2/13/24"],
        ["45323"],
        ["45323,5"],
        ["February 1, 2024"],
        ["01/02/2024", "13/02/2024"],
        ["2/1/2024 3:05 PM", "2/13/2024"],
        [datetime(2024, 2, 1, 8)],
    ],
)
def test_dates(texts):
    assert parse_first_date(*texts) == date(2024, 2, 1)


@pytest.mark.parametrize(
    "texts",
    [
        ["01/02/2024"],
        ["01/02/2024", "13/02/2024", "02/13/2024"],
        ["01/02/03"],
        ["21-03-15"],
        ["30.02.2024"],
    ],
)
def test_ambiguous_dates_are_rejected(texts):
    with pytest.raises(InputError, match="row 2, column day"):
        parse_first_date(*texts)


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_ROWS", "MAX_COLUMNS", "MAX_CELLS"])
def test_limits(monkeypatch, limit):
    monkeypatch.setattr(reader, limit, 1)
    with pytest.raises(InputError, match="limit"):
        parse("step,start_s\na,1\nb,2\n")


def test_unpacked_size_is_checked_before_reading(monkeypatch):
    monkeypatch.setattr(xlsx, "MAX_UNPACKED_BYTES", 10_000)
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/workbook.xml", " " * 20_000)
    with pytest.raises(InputError, match="unpacks to more"):
        parse(content.getvalue())


def make_edited_xlsx(change):
    """A workbook whose one sheet has been edited as XML."""
    with (
        zipfile.ZipFile(io.BytesIO(make_xlsx(data={"A1": "step", "B1": "start_s"}))) as source,
        zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            text = source.read(name).decode()
            target.writestr(name, change(text) if name.endswith("sheet2.xml") else text)
    return content.getvalue()


def make_xlsx_with_rows(rows):
    return make_edited_xlsx(lambda sheet: sheet.replace("</sheetData>", f"{rows}</sheetData>"))


def test_a_workbook_needs_no_cell_references_and_is_limited_without_them():
    cell = "<c><v>1.5</v></c>"
    assert parse(make_xlsx_with_rows(f"<row>{cell * 2}</row>")).rows[0].number("start_s") == 1.5
    wide, long = f"<row>{cell * 5000}</row>", f"<row>{cell}</row>" * 5000
    with pytest.raises(InputError, match="limit of 20,000,000 cells"):
        parse(make_xlsx_with_rows(wide + long))


@pytest.mark.parametrize(
    "text",
    [
        "Items\n\nItem,Guide\nFlow,Smooth\n",
        "Items;\nItem;Guide\nFlow;Smooth\n",
        "Item;;\nFlow;;\n",
        make_xlsx(data={"A1": "Items", "A2": "Item", "B2": "Guide", "A3": "Flow"}),
    ],
    ids=range(4),
)
def test_title_row_is_not_taken_as_the_header(text):
    rows = parse(text, ["item"], {"item": ["items"], "guide": []}).rows
    assert [row.text("item") for row in rows] == ["Flow"]


def test_case_lookup_accepts_any_unique_path_suffix():
    names = CaseLookup(["2021/a.mp4", "2022/a.mp4", "2022/b.mp4", "2021.03.31", "B"])
    rows = parse("case\n2021\\A\nb.MP4\nB\n2021.03\na\n", ["case"]).rows
    assert [names.find_name(row, "case") for row in rows[:4]] == [
        "2021/a.mp4",
        "2022/b.mp4",
        "B",
        None,
    ]
    with pytest.raises(InputError, match=r"row 6, column case: could be 2021/a.mp4 or 2022/a.mp4"):
        names.find_name(rows[4], "case")


def test_text_never_becomes_a_formula_and_numbers_stay_numbers():
    row = ["=1+1", " @x", "-2+3", "\t+a", "-2.5", -2.5, np.float64(-1.5), np.nan, None, "a\r=b"]
    header, written = csv.reader(io.StringIO(format_csv(["=h"], [row]), newline=""))
    assert header == ["'=h"]
    assert written == ["'=1+1", "' @x", "'-2+3", "'\t+a", "-2.5", "-2.5", "-1.5", "", "", "a\r=b"]


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1))
def test_written_numbers_are_read_back(numbers):
    read = parse(format_csv(["x"], [[number] for number in numbers]), ["x"])
    assert [row.number("x") for row in read.rows] == numbers


@given(st.text('ab1,;\t\r\n". \0', max_size=40))
def test_any_text_is_a_table_or_an_input_error(text):
    try:
        read = parse("a,b\n" + text, ["a"])
    except InputError as error:
        assert str(error).startswith("t.csv")
    else:
        assert all(len(row.cells) == 2 for row in read.rows)


@given(st.lists(st.text("0123,.-e ", max_size=6), min_size=1), st.sampled_from(";\t"))
def test_column_parser_matches_cell_parser(cells, separator):
    read = parse("".join(f"a{separator}{cell}\n" for cell in ["x", *cells]), ["x"])
    for row, number in zip(read.rows, read.parse_numbers("x"), strict=True):
        if np.isnan(number):
            with pytest.raises(InputError):
                row.number("x")
        else:
            assert row.number("x") == number


def edit_workbook(rows, edit):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    edit(book)
    book.save(content := io.BytesIO())
    return content.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["José", "Åsa Øy", "O’Neil", "Müßig-Çelik", "½ °µ"])
def test_excel_encodings_give_the_same_text(encoding, name):
    content = f"file;surgeon\r\na;{name}\r\n".encode(encoding)
    assert parse(content, ["surgeon"]).rows[0].text("surgeon") == name


@given(st.lists(st.sampled_from(NAMES), min_size=1, max_size=6))
def test_utf_8_is_never_taken_for_another_encoding(names):
    assert parse("\n".join(["rater", *names]), ["rater"]).get_texts("rater") == names


def test_merged_cells_fill_their_range():
    def merge(book):
        for cells in ("A1:B1", "C2:C4"):
            book.active.merge_cells(cells)

    rows = [["item", None, "step"], ["a", None, "phaco"], ["b"], ["c"], ["d"]]
    table = parse(edit_workbook(rows, merge), ["item"])
    assert table.get_texts("step") == ["phaco", "phaco", "phaco", ""]
    assert (table.get_texts("item"), table.get_unused_headings()) == (list("abcd"), [])


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (7, "0000000", "0000007"),
        (123456, "00", "123456"),
        (12345, '"P"000\\-0000', "P001-2345"),
        (23.456, "00", "23.456"),
        (123456789012, "General", "123456789012"),
        (time(0, 5), "h:mm", "00:05"),
        (time(0, 0, 5), "h:mm", "00:00:05"),
        (time(0, 0, 5), "mm:ss", "00:00:05"),
        (timedelta(hours=25, minutes=30), "[h]:mm", "25:30"),
        (timedelta(hours=25, minutes=30), "[h]:mm:ss", "25:30:00"),
    ],
)
def test_cell_reads_as_the_sheet_displays_it(value, number_format, expected):
    def set_format(book):
        book.active["B3"].number_format = number_format

    content = edit_workbook([[], [None, "x"], [None, value]], set_format)
    assert parse(content, ["x"]).get_texts("x") == [expected]


def test_hidden_sheet_is_ignored():
    def add_hidden_sheet(book):
        sheet = book.copy_worksheet(book.active)
        sheet["A2"], sheet.sheet_state = "old", "hidden"

    assert parse(edit_workbook([["x"], ["new"]], add_hidden_sheet), ["x"]).get_texts("x") == ["new"]


def test_placeholders_are_empty_but_similar_names_are_not():
    table = parse("x,y\nn/a,1\n-,1\n#N/A,1\nNa,1\nNan,1\n", ["x"])
    assert [row.text("x") for row in table.rows] == table.get_texts("x") == [*[""] * 3, "Na", "Nan"]


def test_escaped_text_is_read_back_unchanged():
    names = ["+Ann", "=B", "'t Hooft"]
    assert parse(format_csv(["x"], [[name] for name in names]), ["x"]).get_texts("x") == names


def test_undecodable_file_name_is_written_as_utf_8_and_found_again():
    name = b"caf\xe9.mp4".decode(errors="surrogateescape")
    (row,) = parse(format_csv(["case"], [[name]]).encode(), ["case"]).rows
    assert CaseLookup([name, "b.mp4"]).find_name(row, "case") == name


def test_unused_columns_are_named_unless_empty():
    table = parse("a,Surgon,blank\n1,2,\n", ["a"])
    table.rows[0].text("a")
    assert table.describe_unused_columns() == "t.csv: columns not used: 'Surgon'"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("D:\\Videos\\2021\\a.mp4", "2021/a.mp4"),
        ("/mnt/archive/2021/A", "2021/a.mp4"),
        ("/mnt/archive/2022/a.mp4", None),
        ("/mnt/2021/a.mov", None),
        ("C:\\monday.mp4", "monday"),
        ("", None),
    ],
)
def test_case_lookup_accepts_a_longer_path(text, expected):
    (row,) = parse(f"case,x\n{text},1\n", ["case"]).rows
    assert CaseLookup(["2021/a.mp4", "monday"]).find_name(row, "case") == expected


@pytest.mark.parametrize(
    ("header_width", "row_width", "row_count"),
    [(2, 2, 1_000_001), (100, 100, 200_001), (2000, 1, 10_001)],
)
def test_oversized_csv_is_rejected_before_its_rows_are_built(header_width, row_width, row_count):
    header = ",".join(f"c{index}" for index in range(header_width))
    content = (header + ("\n" + "," * (row_width - 1)) * row_count).encode()
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="over the limit"):
            parse(content, ["c0"])
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_output_is_utf_8_in_an_ascii_locale(tmp_path):
    code = "import sys, pathlib, phacobox.tables as t; "
    code += "t.write_csv(pathlib.Path(sys.argv[1]), ['a', 'b'], [['Jos\\xe9', sys.argv[2]]])"
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", code, tmp_path / "a.csv", "Müller".encode()]
    subprocess.run(command, env=environment, check=True)
    assert (tmp_path / "a.csv").read_bytes() == "a,b\r\nJosé,Müller\r\n".encode()
