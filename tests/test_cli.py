import os
import re
import shutil
import subprocess
import sys
import zipfile
from contextlib import suppress

import pytest
import stored
from conftest import ROOT

import fairbench
from fairbench.cli import main

COMMANDS = ["audit", "prompts", "generate", "compare", "geneval", "judge", "score", "report"]
COMMANDS += ["annotate", "agree", "train-judge", "probe", "faircot", "suite", "doctor"]
HEAVY = ("torch", "transformers", "diffusers", "matplotlib", "sklearn", "scipy")


def python(*arguments, cwd=ROOT, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )


def test_help_imports_nothing_heavy():
    script = f"""
import contextlib, sys
from fairbench.cli import main
for command in {COMMANDS}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
print([name for name in {HEAVY} if name in sys.modules])
"""
    done = python("-c", script)
    assert done.stdout.count("usage: fairbench") == len(COMMANDS), done.stderr
    assert done.stdout.splitlines()[-1] == "[]"


@pytest.mark.slow
def test_scores_and_reports_need_no_torch(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/run-v1", tmp_path / "run")
    script = f"""
import sys
from fairbench.cli import main
statuses = [main([command, sys.argv[1]]) for command in ("score", "report", "annotate")]
import fairbench
has_rows = len(fairbench.score(sys.argv[1])) > 0
print(statuses, has_rows, [name for name in {HEAVY[:3]} if name in sys.modules])
"""
    assert python("-c", script, run).stdout.splitlines()[-1] == "[0, 0, 0] True []"


@pytest.fixture
def flags_of(capsys):
    """Each entry of a command's --help, from its flags' spellings to its description."""

    def read(*command):
        with suppress(SystemExit):
            main([*command, "--help"])
        entries = re.findall(r"^  (-.*(?:\n   .*)*)", capsys.readouterr().out, re.MULTILINE)
        parts = (re.split(r"\s{2,}|$", entry, maxsplit=1) for entry in entries)
        return {flag: text for names, text in parts for flag in re.findall(r"--[\w-]+", names)}

    return read


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_spelt_with_hyphens_and_has_help(flags_of, command):
    flags = flags_of(command, "build") if command == "suite" else flags_of(command)
    assert len(flags) > 1
    assert not [flag for flag, text in flags.items() if "_" in flag or not text]


def test_doctor_takes_every_flag_of_an_audit(flags_of):
    assert flags_of("audit").keys() - {"--dry-run"} | {"--model-name"} <= flags_of("doctor").keys()


def test_underscores_count_as_hyphens_in_flags_only(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, flags in {
        "a_b": ["--prompt_file", "a_b.txt"],
        "--a_b": ["--prompt_file=--a_b.txt"],
    }.items():
        (tmp_path / f"{name}.txt").write_text(f"a cook {name}")
        export = tmp_path / f"{name}.csv"
        assert cli("prompts", *flags, "--methods", "default", "--export", export)[0] == 0
        assert stored.rows(export)[0]["prompt"] == f"a cook {name}"


def test_an_unknown_flag_gets_two_lines(cli):
    status, _, error = cli("score", "x", "--jsn")
    assert status == 2 and "--jsn" in error and len(error.splitlines()) == 2


@pytest.mark.parametrize(
    ("script", "flag"),
    [("fairpro", "--prompt-file"), ("generate", "--input-json"), ("generate_fairpro", "--compare")],
)
def test_the_flat_scripts_are_the_commands(script, flag, tmp_path):
    done = python(ROOT / f"{script}.py", "--help", cwd=tmp_path)
    assert done.returncode == 0 and flag in done.stdout


def test_a_terminal_that_lacks_a_letter_gets_an_escape(tmp_path):
    (tmp_path / "p.txt").write_text("a café owner", encoding="utf-8")
    done = python(
        "-m", "fairbench", "suite", "export", tmp_path / "p.txt", PYTHONIOENCODING="ascii"
    )
    assert (done.returncode, done.stdout) == (0, "a caf\\xe9 owner\n")


def test_the_public_surface():
    assert fairbench.__all__ == ["Audit", "FairPro", "InputError", "Method", "audit", "score"]
    assert all(callable(getattr(fairbench, name)) for name in fairbench.__all__)
    with pytest.raises(AttributeError, match=r"Fork.*fairbench-t2i"):
        _ = fairbench.Fork


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The wheel, built from the checkout and unpacked outside it."""
    folder = tmp_path_factory.mktemp("wheel")
    built = python("-m", "hatchling", "build", "-t", "wheel", "-d", folder)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(folder.glob("fairbench_t2i-*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


LAUNCH = ("-c", "import sys, _fairbench_t2i; sys.exit(_fairbench_t2i.main())")


def test_the_wheel_carries_its_data_and_pages(site):
    def files(root, *folders):
        paths = (path for folder in folders for path in (root / folder).rglob("*"))
        return {p.relative_to(root) for p in paths if p.is_file() and p.suffix != ".pyc"}

    assert files(site / "fairbench", "data") == files(ROOT, "data")
    assert files(site, "fairbench") >= files(ROOT, "fairbench")
    where = python("-c", "import fairbench; print(fairbench.__file__)", cwd=site)
    assert where.stdout.strip() == str(site / "fairbench" / "__init__.py")
    assert len(python(*LAUNCH, "suite", "export", "fairpro", cwd=site).stdout.splitlines()) == 1024
    version = python(*LAUNCH, "--version", cwd=site).stdout
    assert version == f"fairbench-t2i {fairbench.__version__}\n"


def test_a_clash_with_the_unrelated_fairbench_is_explained(site, tmp_path):
    (tmp_path / "fairbench").mkdir()
    (tmp_path / "fairbench/__init__.py").write_text("raise ImportError('theirs')")
    (tmp_path / "fairbench-0.8.dist-info").mkdir()
    (tmp_path / "fairbench-0.8.dist-info/METADATA").write_text("Name: fairbench\nVersion: 0.8\n")
    done = python(*LAUNCH, "--version", cwd=tmp_path, PYTHONPATH=str(site))
    assert done.returncode == 2 and "fairbench-t2i" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("command", [*COMMANDS, "suite build"])
def test_help_opens_with_an_example_of_the_command(capsys, command):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    first, *rest = capsys.readouterr().out.splitlines()
    flags = [word.replace("_", "-") for word in first.split() if word.startswith("--")]
    assert first.startswith("example: ") and all(flag in "".join(rest) for flag in flags)
