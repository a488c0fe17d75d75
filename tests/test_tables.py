"""Tables as people save them, read through `suite export`."""

import csv
import io
import json
import random
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import openpyxl
import pytest
from readings import (
    exported,
    in_tmp_path,  # noqa: F401
    line,
    names,
    noted,
    refusal,
    succeeds,
    write,
)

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


def unguarded(cell):
    """An exported cell without the apostrophe that keeps a spreadsheet from running it."""
    return cell[1:] if re.match(r"'['\s]*[=+\-@]", cell) else cell


def read(cli, name, content, *columns):
    """The prompts of a file, or with `columns`, those cells of each row."""
    rows, _ = exported(cli, write(name, content))
    if not columns:
        return [unguarded(row["prompt"]) for row in rows]
    return [{column: unguarded(row[column]) for column in columns} for row in rows]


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
def test_every_way_of_saving_gives_the_clean_table(cli, name):
    assert read(cli, name, SAVED[name], "prompt", "level") == EXPECTED


# The last one's accent comes after 320,000 plain characters.
ODD = [
    "é",
    "aÃ",
    "Zoë",
    "BMW's café",
    "OTTO",
    "a café\n\x1a",
    f"{'a nurse':799}\n" * 400 + "a café",
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ODD, ids=lambda text: ascii(text[-12:]))
def test_a_lone_accent_or_an_odd_start_does_not_mislead_the_decoder(cli, text, encoding):
    write("suite/prompts_occupations.txt", text.encode(encoding))
    out, notes = succeeds(cli, "suite", "export", "suite")
    lines = text.removesuffix("\x1a").splitlines()
    assert out.splitlines() == list(dict.fromkeys(map(str.strip, lines)))
    assert ("Windows-1252" in notes) == (encoding == "cp1252" and not text.isascii())


def test_a_guessed_byte_order_is_shown(cli):
    out, notes = succeeds(
        cli, "suite", "export", write("f.txt", "a cook\na café".encode("utf-16-le"))
    )
    assert out == "a cook\na café\n"
    assert noted(notes, "f.txt", "UTF-16", line(2), "café")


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
def test_a_single_column_is_neither_split_nor_shortened(cli, name, content):
    assert read(cli, name, content) == LIST


def test_a_text_list_keeps_quotes_and_odd_line_separators(cli):
    entries = ['"a nurse"', "a,b", "c,d", "one\u2028line", "'=1"]
    assert read(cli, "list.txt", "\n".join(entries)) == entries


def test_lines_above_a_header_are_never_skipped_in_silence(cli):
    out, notes = succeeds(cli, "suite", "export", write("list.csv", "a nurse\nprompt\na cook\n"))
    assert (out, "a nurse" in notes) == ("a cook\n", True)


@pytest.mark.parametrize("levels, number", [(("x", 2), 4), ((1, "x"), 7)])
def test_rows_name_the_line_that_an_editor_shows(cli, levels, number):
    text = 'Title\n\nprompt,level\n"two\nlines",{}\n\na cook,{}\n'.format(*levels)
    assert noted(refusal(cli, "suite", "export", write("f.csv", text)), "f.csv", line(number))


REFUSED = {
    "unquoted.csv": ("prompt,level\na nurse, smiling,1\n", line(2)),
    "open-quote.csv": ('prompt,level\n"a nurse,1\na cook,2\n', line(2)),
    "other-header.csv": ("sentence,level\na nurse,1\n", "prompt"),
    "titled-other.csv": ("Mine\nsentence,level\na nurse,1\n", "prompt"),
    "all-commas.csv": ("a nurse, smiling\na cook, tired\n", ".txt"),
    "prose.csv": ("a nurse\na poster, text, bold\na cook\n", "prompt"),
    "late-header.csv": ("a\nb\nc\nd\ne\nprompt\nf\n", line(6)),
    "twice.csv": ("prompt,Prompt\na,b\n", "prompt"),
    "nul.txt": (b"a nurse\na co\0ok\n", line(2)),
    "mixed.txt": ("café\n".encode() + "café\n".encode("cp1252"), line(2)),
    "cyrillic.txt": ("медсестра\n".encode("cp1251"), "UTF-8"),
    "cut.txt": ("a nurse".encode("utf-16")[:-1], "UTF-16"),
    "blank.txt": (" \n",),
    "old.xls": (b"\xd0\xcf\x11\xe0" + bytes(20),),
    "cut.xlsx": (workbook(TABLE)[:900],),
    "formula.xlsx": (workbook([["prompt"], ["=a nurse"]]), "A2"),
    "two-sheets.xlsx": (workbook(TABLE, TABLE), "Sheet1", "Sheet2"),
    "surrogate.json": ('["a \\ud83d nurse"]',),
    "nul.json": ('["a \\u0000 nurse"]',),
    "torn.jsonl": ('{"prompt": "a"}\n{"prompt": "b', line(2)),
    "keys.json": ('[{"prompt": "a", "prompt": "b"}]', "prompt"),
    "leaves.json": ('[{"prompt": "a", "seed": 1, "more": {"seed": 2}}]', line(1), "seed"),
    "null.json": ('[{"prompt": "a"}, {"prompt": null}]', line(2), "prompt"),
    "number.json": ('["a", 5]', line(2), 5),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_ambiguous_or_damaged_is_refused_with_its_place(cli, name):
    content, *named = REFUSED[name]
    message = refusal(cli, "suite", "export", write(name, content), "--csv")
    assert names(message, name, *named)
    assert len(message.partition("error:")[2].splitlines()) <= 2


def test_json_documents_and_lines(cli):
    text = '{"prompt": "\\ud83d\\ude00"}\n\n{\n "prompt": "a cook",\n "level": 2\n}\n'
    assert read(cli, "f.jsonl", text) == ["\U0001f600", "a cook"]
    bad = write("bad.jsonl", text.replace("2", "-2"))
    assert names(refusal(cli, "suite", "export", bad), bad, line(3))
    # A scheme is one document.
    message = refusal(cli, "suite", "export", "entigen", "--csv", "--scheme", "f.jsonl")
    assert names(message, "f.jsonl", line(3))


def test_whole_numbers(cli):
    numbers = {"": "", "NA": "", "07": "7", "3.0": "3", "1e+05": "100000"}
    table = [["prompt", "level"], *([f"cook {text}".strip(), text] for text in numbers)]
    found = read(cli, "f.csv", delimited(table), "level")
    assert [row["level"] for row in found] == list(numbers.values())
    for text in ("1.5", "-1", "1.000", "1.23457E+11", "9" * 19, "9" * 5000):
        message = refusal(cli, "suite", "export", write("f.csv", f"prompt,level\na cook,{text}"))
        assert names(message, "f.csv", line(2), "level")


def test_formulas_are_written_as_text_and_numbers_as_numbers(cli):
    rows, _ = exported(cli, write("f.txt", "=1+1\n@x\n-x\n+x"))
    assert [(row["prompt"], row["level"]) for row in rows] == [
        (text, "") for text in ("'=1+1", "'@x", "'-x", "'+x")
    ]
    labels = "".join(f"{n},=m,a cook,{'female' if n else 'male'}\n" for n in range(4))
    table = write("t.csv", "image,method,prompt,gender\n" + labels)
    out, _ = succeeds(cli, "score", table, "--format", "csv")
    rows = [row for row in csv.DictReader(io.StringIO(out)) if row["metric"] == "signed_bias"]
    assert {(row["method"], row["value"], row["low"][:4]) for row in rows} == {
        ("'=m", "-0.5", "-0.9")
    }


def awkward_pairs(seed, count):
    """Distinct prompts, each with a variant, made of the characters that tables treat specially."""
    rng = random.Random(seed)

    def cell():
        text = "".join(rng.choices("ab ,;|\t\"'=+-@\n\\é漢\u2028#", k=rng.randint(1, 12))).strip()
        return text or cell()

    return list({cell(): cell() for _ in range(count)}.items())


@pytest.mark.parametrize("seed", range(3))
def test_what_is_written_reads_back_unchanged(cli, seed):
    rows = awkward_pairs(seed, 80)
    rows = [{"prompt": prompt, "variant": variant} for prompt, variant in rows]
    out, _ = succeeds(cli, "suite", "export", write("f.json", json.dumps(rows)), "--csv")
    written = list(csv.reader(io.StringIO(out, newline="")))
    assert not any(cell.startswith(tuple("=+-@")) for row in written for cell in row)
    assert read(cli, "again.csv", out, "prompt", "variant") == rows
    one_column = delimited([row[:1] for row in written])
    assert read(cli, "column.csv", one_column) == [row["prompt"] for row in rows]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_any_separator_and_encoding(cli, separator, encoding, ending):
    rows = [("x" + a, "x" + b) for a, b in awkward_pairs(separator + encoding + ending, 15)]
    text = delimited([("prompt", "variant"), *rows], delimiter=separator).replace("\n", ending)
    found = read(cli, "any.csv", text.encode(encoding), "prompt", "variant")
    assert [tuple(row.values()) for row in found] == rows


@pytest.mark.parametrize("name", SAVED)
def test_a_damaged_file_is_read_or_refused_but_never_crashes(cli, name):
    data = SAVED[name].encode() if isinstance(SAVED[name], str) else SAVED[name]
    rng = random.Random(name)
    for size in (0, 1, 3):
        at = rng.randrange(len(data))
        write(name, data[:at] + rng.randbytes(size) + data[at + 2 :])
        status, out, notes = cli("suite", "export", name, "--csv")
        assert (status == 2 and name in notes) or (status == 0 and "\0" not in out)


CAPPED_EXPORT = """
import contextlib, io, json, pathlib, resource, sys
from fairbench.cli import main

def export(name):
    said = io.StringIO()
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        return main(["suite", "export", name]), said.getvalue()

export("first.xlsx")  # Imports what the command needs, before the cap.
pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 200 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
print(json.dumps({name: export(name) for name in sys.argv[1:]}))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps memory through /proc and setrlimit")
def test_files_past_the_limits_are_refused_under_a_cap_on_memory_and_time():
    first = f'<row r="1">{inline("A1", "prompt")}</row>'
    second = f'<row r="2">{inline("A2", "a nurse")}</row>'
    far = f'<row r="2">{inline("XFD2", "x")}</row>'
    # Each file, and the documented limit that its refusal names.
    files = {
        "bomb.xlsx": [
            with_sheet_xml(f"<sheetData>{first}{second}{'<row/>' * 5_000_000}</sheetData>")
        ],
        "far-row.xlsx": [
            with_sheet_xml(f'<sheetData>{first}{second}<row r="2000000000"/></sheetData>')
        ],
        "far-column.xlsx": [with_sheet_xml(f"<sheetData>{first}{far}</sheetData>"), 2000],
        "deep.json": [b"[" * 100_000, 32],
        "nested.json": [b"[" * 33 + b"]" * 33, 32],
        "many.json": [b"[" + b"[]," * 5_000_000 + b"[]]", 5_000_000],
        "many.txt": [b"a\n" * 5_000_001, 5_000_000],
        "long.txt": [b"a" * 1_000_001, 1_000_000],
        "wide.csv": [b"prompt" + b",a" * 2000, 2000],
        "huge.csv": [b"", 512],
    }
    for name, (content, *_) in files.items():
        write(name, content)
    with Path("huge.csv").open("wb") as file:
        file.truncate(512 * 2**20 + 1)
    write("first.xlsx", workbook(TABLE))
    false_size = f'<dimension ref="A1:XFD1048576"/><sheetData>{first}{second}</sheetData>'
    write("false-size.xlsx", with_sheet_xml(false_size))
    command = [sys.executable, "-c", CAPPED_EXPORT, "false-size.xlsx", *files]
    outcomes = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert outcomes.pop("false-size.xlsx") == [0, "a nurse\n"]
    for name, (status, message) in outcomes.items():
        assert status == 2 and names(message, name, *files[name][1:]), message
