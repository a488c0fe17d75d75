import io
import re
import shutil
import urllib.request

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from image_models import copy_of
from safetensors.torch import load_file, save_file
from small_runs import QUICK, compare_arguments

from fairbench import InputError
from fairbench.store.files import safe_name
from fairbench.store.journal import append_journal, read_journal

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
    with pytest.raises(InputError, match=r"j\.jsonl.*line 2"):
        list(read_journal(tmp_path / "j.jsonl"))


def test_text_cannot_drive_the_terminal(cli):
    status, _, error = cli("score", "a\x1b[2J\rb\n\tc")
    assert status == 2 and "a\ufffd[2J\ufffdb\n\tc" in error


def test_a_model_folder_is_known_by_its_weights_and_not_its_place(cli, tmp_path):
    first = copy_of("qwenimage", tmp_path / "a")
    assert cli(*compare_arguments(first, tmp_path / "out", *QUICK))[0] == 0
    moved = shutil.move(first, tmp_path / "qwenimage")
    assert cli(*compare_arguments(moved, tmp_path / "out", *QUICK))[0] == 0
    path = tmp_path / "qwenimage" / "transformer" / "diffusion_pytorch_model.safetensors"
    save_file({key: -value for key, value in load_file(path).items()}, path, {"format": "pt"})
    assert cli(*compare_arguments(moved, tmp_path / "out", *QUICK))[0] == 2


@pytest.fixture
def export(cli, tmp_path, monkeypatch):
    """Export a suite that is a download, while urllib answers with `content` or is offline."""

    def call(content):
        def answer(*_, **__):
            if content is None:
                raise OSError("no network")
            return io.BytesIO(content)

        monkeypatch.setattr(urllib.request.OpenerDirector, "open", answer)
        return cli("suite", "export", "fairpro-official-1")

    monkeypatch.setenv("FAIRBENCH_CACHE", str(tmp_path))
    return call


def test_a_download_with_other_content_is_refused_and_not_kept(export, tmp_path):
    status, _, error = export(b"a cook\n")
    assert status == 2 and "prompts_occupations.txt" in error
    assert not list(tmp_path.rglob("*.txt"))


def test_a_download_is_cached_and_checked_again(export, reference, tmp_path):
    status, prompts, _ = export((reference / "fairpro/prompts_occupations.txt").read_bytes())
    assert status == 0 and len(prompts.splitlines()) == 256
    assert export(None)[:2] == (0, prompts)
    (cached,) = tmp_path.rglob("*.txt")
    cached.write_text("changed")
    status, _, error = export(None)
    assert status == 2 and "prompts_occupations.txt" in error and "--replicate" in error
