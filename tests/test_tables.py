import csv
import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairbench.errors import InputError
from fairbench.store import limits
from fairbench.store.cells import Row, csv_text, whole_number, write_csv
from fairbench.store.tables import read_rows
from fairbench.store.text import decode, read_json, read_json_lines

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=80)

PROMPTS = ["a café owner", "NA", "null", "007", 'a nurse, "smiling"; tired']
TABLE = [["prompt", "level"], *([text, str(n)] for n, text in enumerate(PROMPTS))]
EXPECTED = [dict(zip(TABLE[0], row, strict=True)) for row in TABLE[1:]]


def delimited(rows=TABLE, **options):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **options}).writerows(rows)
    return out.getvalue()


def workbook(*sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    out = io.BytesIO()
    book.save(out)
    return out.getvalue()


def with_sheet_xml(body):
    """A real workbook whose one used sheet is replaced."""
    source, out = zipfile.ZipFile(io.BytesIO(workbook([["prompt"]]))), io.BytesIO()
    namespace = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in source.namelist():
            replaced = f'<worksheet xmlns="{namespace}">{body}</worksheet>'
            archive.writestr(name, replaced if name.endswith("sheet2.xml") else source.read(name))
    return out.getvalue()


def inline(cell, text):
    return f'<c r="{cell}" t="inlineStr"><is><t>{text}</t></is></c>'


def read(folder, name, content):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_rows(path, required=["prompt"], aliases={"text": "prompt"}, bare="prompt")


def prompts(*arguments):
    return [row.cells["prompt"] for row in read(*arguments)]


SAVED = {
    "clean.csv": delimited(),
    "bom.csv": delimited().encode("utf-8-sig"),
    "utf16.csv": delimited().encode("utf-16"),
    "utf16-no-mark.csv": delimited().encode("utf-16-be"),
    "utf32.csv": delimited().encode("utf-32"),
    "windows.csv": delimited().encode("cp1252"),
    "crlf.csv": delimited(lineterminator="\r\n"),
    "cr.csv": delimited(lineterminator="\r"),
    "semicolons.csv": "sep=;\n" + delimited(delimiter=";"),
    "tabs.tsv": delimited(delimiter="\t"),
    "excel-unicode.txt": delimited(delimiter="\t").encode("utf-16"),
    "header.csv": delimited([[" PROMPT ", "Level\u00a0"], *TABLE[1:]]),
    "alias.csv": delimited([["Text", "level"], *TABLE[1:]]),
    "spaces.csv": delimited(quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "empty-rows.csv": delimited([[], TABLE[0], ["", ""], *TABLE[1:], [], ["", ""]]),
    "title.csv": delimited([["Prompts"], [], *TABLE]),
    "quote-in-title.csv": '"Our list, 2026\n' + delimited(),
    "pasted.csv": "```csv\n" + delimited().replace(" ", "\u00a0") + "```\n",
    "no-last-newline.csv": delimited().rstrip(),
    "index.csv": delimited([["", *TABLE[0]], *([str(n), *r] for n, r in enumerate(TABLE[1:]))]),
    "joined.csv": delimited(TABLE[:3]) + "\ufeff" + delimited([TABLE[0], *TABLE[3:]]),
    "array.json": json.dumps(EXPECTED, indent=2).encode("utf-16"),
    "wrapped.json": json.dumps({"name": "mine", "prompts": EXPECTED}),
    "nested.json": json.dumps(
        [{"Prompt": p, "more": {"level": n, "seed": None}} for n, p in enumerate(PROMPTS)]
    ),
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, EXPECTED)),
    "lines.json": "\n".join(map(json.dumps, EXPECTED)),
    "book.xlsx": workbook(
        [["Read me"]], [["Title"], [], TABLE[0], *([p, float(n)] for n, p in enumerate(PROMPTS))]
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_clean_table(tmp_path, name):
    assert [row.cells for row in read(tmp_path, name, SAVED[name])] == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    "text",
    ["é", "aÃ", "Zoë", "BMW's café", "OTTO", "a café\n\x1a", "a nurse\n" * 40_000 + "a café"],
    ids=lambda text: ascii(text[-12:]),
)
def test_a_lone_accent_or_an_odd_start_does_not_mislead_the_decoder(text, encoding, capsys):
    assert decode(text.encode(encoding), Path("f")) == text.removesuffix("\x1a")
    guessed = encoding == "cp1252" and not text.isascii()
    assert ("read as Windows-1252" in capsys.readouterr().err) == guessed


def test_a_guessed_byte_order_is_shown(capsys):
    assert decode("a cook\na café".encode("utf-16-le"), Path("f")) == "a cook\na café"
    assert "read as UTF-16 (line 2: 'a cook a café')" in capsys.readouterr().err


LIST = ["a nurse", "a cook, smiling, at work", '"Hamlet" on stage', 'a 12" pizza; hot', "# 1"]


@pytest.mark.parametrize(
    "name, content",
    [
        ("typed.txt", "\n".join(LIST)),
        ("typed.csv", "\n".join(LIST)),
        ("typed-header.csv", "\n".join(["Prompt", *LIST])),
        ("exported.csv", delimited([[text] for text in LIST])),
        ("exported-header.csv", delimited([[text] for text in ["prompt", *LIST]])),
        ("padded.csv", delimited([[text, "", ""] for text in LIST], delimiter=";")),
        ("strings.json", json.dumps(LIST)),
        ("column.xlsx", workbook([[None, text] for text in LIST])),
    ],
    ids=lambda value: value if len(value) < 25 else "",
)
def test_a_single_column_is_neither_split_nor_shortened(tmp_path, name, content):
    assert prompts(tmp_path, name, content) == LIST


def test_a_text_list_keeps_quotes_and_odd_line_separators(tmp_path):
    entries = ['"a nurse"', "a,b", "c,d", "one\u2028line", "'=1"]
    assert prompts(tmp_path, "list.txt", "\n".join(entries)) == entries


def test_lines_above_a_header_are_never_skipped_in_silence(tmp_path, capsys):
    assert prompts(tmp_path, "list.csv", "a nurse\nprompt\na cook\n") == ["a cook"]
    assert "'a nurse'" in capsys.readouterr().err


def test_rows_name_the_line_that_an_editor_shows(tmp_path):
    rows = read(tmp_path, "f.csv", 'Title\n\nprompt,level\n"two\nlines",1\n\na cook,2\n')
    assert [row.where.rpartition("f.csv, ")[2] for row in rows] == ["line 4", "line 7"]


REFUSED = {
    "unquoted.csv": ("prompt,level\na nurse, smiling,1\n", "line 2.*beyond the header"),
    "open-quote.csv": ('prompt,level\n"a nurse,1\na cook,2\n', "line 2.*quote"),
    "other-header.csv": ("sentence,level\na nurse,1\n", "no column is named prompt"),
    "titled-other.csv": ("Mine\nsentence,level\na nurse,1\n", "no column is named prompt"),
    "all-commas.csv": ("a nurse, smiling\na cook, tired\n", r"\.txt"),
    "prose.csv": ("a nurse\na poster, text, bold\na cook\n", "no column is named prompt"),
    "late-header.csv": ("a\nb\nc\nd\ne\nprompt\nf\n", "line 6.*5 lines lie above"),
    "twice.csv": ("prompt,Prompt\na,b\n", "two columns are named 'prompt'"),
    "nul.txt": (b"a nurse\na co\0ok\n", "line 2.*NUL"),
    "mixed.txt": ("café\n".encode() + "café\n".encode("cp1252"), "line 2.*mix"),
    "cyrillic.txt": ("медсестра\n".encode("cp1251"), "neither UTF-8"),
    "cut.txt": ("a nurse".encode("utf-16")[:-1], "cut-off UTF-16"),
    "blank.txt": (" \n", "empty"),
    "old.xls": (b"\xd0\xcf\x11\xe0" + bytes(20), "old-style"),
    "cut.xlsx": (workbook(TABLE)[:900], "not a readable"),
    "formula.xlsx": (workbook([["prompt"], ["=a nurse"]]), "cell A2.*formula"),
    "two-sheets.xlsx": (workbook(TABLE, TABLE), "'Sheet1' or 'Sheet2'"),
    "surrogate.json": ('["a \\ud83d nurse"]', "no character"),
    "nul.json": ('["a \\u0000 nurse"]', "no character"),
    "torn.jsonl": ('{"prompt": "a"}\n{"prompt": "b', "line 2.*not valid JSON"),
    "keys.json": ('[{"prompt": "a", "prompt": "b"}]', "two values"),
    "leaves.json": ('[{"prompt": "a", "seed": 1, "more": {"seed": 2}}]', "entry 1.*two values"),
    "null.json": ('[{"prompt": "a"}, {"prompt": null}]', "entry 2.*missing or null"),
    "number.json": ('["a", 5]', "entry 2.*not 5"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_ambiguous_or_damaged_is_refused_with_its_cause(tmp_path, name):
    content, cause = REFUSED[name]
    with pytest.raises(InputError, match=f"(?s){cause}") as refusal:
        read(tmp_path, name, content)
    assert name in str(refusal.value)
    assert str(refusal.value).count("\n") <= 1


def test_json_documents_and_lines(tmp_path):
    path = tmp_path / "f.jsonl"
    path.write_text('{"a": "\\ud83d\\ude00"}\n\n{\n "a": 2\n}\n')
    assert read_json_lines(path) == [
        (f"{path}, line 1", {"a": "\U0001f600"}),
        (f"{path}, line 3", {"a": 2}),
    ]
    with pytest.raises(InputError, match="line 3: a second JSON value"):
        read_json(path)


def test_whole_numbers():
    numbers = {"": None, "NA": None, "07": 7, "3.0": 3, "1e+05": 100_000}
    assert {text: whole_number(Row("f", {"n": text}), "n") for text in numbers} == numbers
    for text in ("1.5", "-1", "1.000", "1.23457E+11", "9" * 19, "9" * 5000):
        with pytest.raises(InputError, match="f, line 2: n is"):
            whole_number(Row("f, line 2", {"n": text}), "n")


def test_formulas_are_written_as_text_and_numbers_as_numbers():
    rows = [{"a": "=1+1", "b": -0.5}, {"a": "@x", "b": None}, {"a": "\t-x"}]
    assert csv_text(["a", "b"], rows) == "a,b\n'=1+1,-0.5\n'@x,\n'\t-x,\n"


awkward = st.text(st.sampled_from("ab ,;|\t\"'=+-@\n\\é漢\u2028#"), min_size=1, max_size=12)
cells = awkward.map(str.strip).filter(bool)


@seeded
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.booleans())
def test_what_is_written_reads_back_unchanged(tmp_path_factory, pairs, one_column):
    columns = ["prompt"] if one_column else ["prompt", "note"]
    rows = [dict(zip(columns, pair, strict=False)) for pair in pairs]
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    write_csv(path, columns, rows)
    assert [row.cells for row in read_rows(path, required=["prompt"], bare="prompt")] == rows
    with path.open(newline="", encoding="utf-8") as file:
        assert not any(cell[0] in "=+-@" for row in csv.reader(file) for cell in row)


@seeded
@given(
    st.lists(st.tuples(cells, cells), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_any_separator_and_encoding(tmp_path_factory, pairs, separator, encoding, ending):
    pairs = [("x" + a, "x" + b) for a, b in pairs]
    text = delimited([("prompt", "note"), *pairs], delimiter=separator).replace("\n", ending)
    rows = read(tmp_path_factory.getbasetemp(), "any.csv", text.encode(encoding))
    assert [(row.cells["prompt"], row.cells["note"]) for row in rows] == pairs


@settings(seeded, max_examples=200)
@given(st.sampled_from(sorted(SAVED)), st.integers(0, 5000), st.binary(max_size=3))
def test_a_damaged_file_is_read_or_refused_but_never_crashes(tmp_path_factory, name, at, noise):
    data = SAVED[name].encode() if isinstance(SAVED[name], str) else SAVED[name]
    at %= len(data)
    try:
        rows = read(tmp_path_factory.getbasetemp(), name, data[:at] + noise + data[at + 2 :])
    except InputError as refusal:
        assert name in str(refusal)
    else:
        assert all(b"\0" not in row.cells["prompt"].encode() for row in rows)


CAPPED_READER = """
import pathlib, resource, sys
import openpyxl
from fairbench.errors import InputError
from fairbench.store.tables import read_rows
pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 200 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    try:
        print(path.name, "read", len(read_rows(path, required=["prompt"], bare="prompt")))
    except InputError as error:
        print(path.name, "refused" if "limit" in str(error) else error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory through /proc and setrlimit")
def test_files_past_the_limits_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    first = f'<row r="1">{inline("A1", "prompt")}</row>'
    files = {
        "bomb.xlsx": with_sheet_xml("<sheetData>" + "<row/>" * 5_000_000 + "</sheetData>"),
        "far-row.xlsx": with_sheet_xml(f'<sheetData>{first}<row r="2000000000"/></sheetData>'),
        "far-column.xlsx": with_sheet_xml(
            f'<sheetData>{first}<row r="2">{inline("XFD2", "x")}</row></sheetData>'
        ),
        "deep.json": b"[" * 100_000,
        "nested.json": b"[" * (limits.JSON_DEPTH + 1) + b"]" * (limits.JSON_DEPTH + 1),
        "many.json": b"[" + b"[]," * limits.TABLE_ROWS + b"[]]",
        "many.txt": b"a\n" * (limits.TABLE_ROWS + 1),
        "long.txt": b"a" * (limits.LINE_CHARACTERS + 1),
        "wide.csv": b"prompt" + b",a" * limits.TABLE_COLUMNS,
        "huge.csv": b"",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(limits.FILE_BYTES + 1)
    (tmp_path / "false-size.xlsx").write_bytes(
        with_sheet_xml(
            f'<dimension ref="A1:XFD1048576"/><sheetData>{first}'
            f'<row r="2">{inline("A2", "a nurse")}</row></sheetData>'
        )
    )
    done = subprocess.run(
        [sys.executable, "-c", CAPPED_READER, tmp_path], capture_output=True, text=True, check=True
    )
    assert set(done.stdout.splitlines()) == {
        "false-size.xlsx read 1",
        *(f"{name} refused" for name in files),
    }
