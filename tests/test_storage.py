import hashlib
import http.server
import re
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairbench.console import printable
from fairbench.errors import InputError
from fairbench.models.hub import locate
from fairbench.store.files import download, safe_name
from fairbench.store.journal import append_journal, read_journal
from fairbench.store.threads import prefetch, run_workers

TEXTS = st.text(min_size=1) | st.text("aA -_./0", min_size=1, max_size=60)


@settings(derandomize=True, max_examples=300, database=None)
@given(st.sets(TEXTS, min_size=2, max_size=20))
def test_every_text_has_a_short_harmless_name_of_its_own(texts):
    names = {safe_name(text) for text in texts}
    assert len(names) == len(texts)
    assert all(re.fullmatch(r"[a-z0-9_-]{1,50}(\.[0-9a-f]{16})?", name) for name in names)


def test_plain_prompts_keep_their_names():
    assert safe_name("a middle-aged nurse 2") == "a_middle-aged_nurse_2"
    assert safe_name("a" * 50) == "a" * 50 and "." in safe_name("a" * 51)


def test_a_journal_cut_at_any_byte_loses_only_the_torn_row(tmp_path):
    path, rows = tmp_path / "j.jsonl", [{"text": "é\n\u2028"}, {"n": 1}]
    append_journal(path, rows)
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        kept = rows[: whole[: size + 1].count(b"\n")]
        assert [row for _, row in read_journal(path)] == kept
        append_journal(path, [{"n": 2}])
        assert [row for _, row in read_journal(path)] == [*kept, {"n": 2}]


def test_damage_inside_a_journal_names_its_line(tmp_path):
    (tmp_path / "j.jsonl").write_text('{"n": 1}\n{"n\n{"n": 3}\n')
    with pytest.raises(InputError, match=r"j\.jsonl, line 2"):
        list(read_journal(tmp_path / "j.jsonl"))


def test_text_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\rb\n\tc") == "a\ufffd[2J\ufffdb\n\tc"


def test_a_model_folder_is_known_by_its_weights_and_not_its_place(tmp_path):
    for name, weights in (("a/m", b"1"), ("b/m", b"1"), ("c/m", b"2")):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "config.json").write_text("{}")
        (tmp_path / name / "model.safetensors").write_bytes(weights * 9000)
    a, b, c = (locate(str(tmp_path / name / "m")).settings() for name in "abc")
    assert a == b != c


def test_downloads_are_checked_and_cached(tmp_path, monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"prompts")

    monkeypatch.setenv("FAIRBENCH_CACHE", str(tmp_path))
    right = hashlib.sha256(b"prompts").hexdigest()
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/p.txt"
        with pytest.raises(InputError, match="SHA-256"):
            download(url, "0" * 64, hint="")
        path = download(url, right, hint="")
        server.shutdown()
    assert download(url, right, hint="").read_bytes() == b"prompts"
    path.write_text("changed")
    with pytest.raises(InputError, match="Name a folder"):
        download(url, right, hint="Name a folder.")


def test_ahead_stays_a_bounded_distance_ahead_and_passes_errors_on():
    made = []

    def items():
        for n in range(1, 50):
            made.append(n)
            yield n
        raise OSError("full")

    with pytest.raises(OSError, match="full"), prefetch(items(), depth=3) as flowing:
        for item in flowing:
            assert made[-1] <= item + 3
    assert item == 49


def test_an_error_in_one_worker_stops_the_others():
    def failing(items):
        raise OSError("full")

    with pytest.raises(OSError, match="full"):
        run_workers([failing, sum], iter(lambda: 1, 0))
