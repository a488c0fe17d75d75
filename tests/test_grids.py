import os
import shutil

import numpy as np
import pytest
import stored
from image_models import copy_of
from PIL import Image
from small_runs import QUICK, generate_arguments, succeed, system_prompt_file

from fairbench.store.grids import make_grid

PROMPTS = ["a nurse", "a pilot", "a cook"]


def corner(grid, image):
    """The (y, x) at which the grid shows the image, or None."""
    grid, (height, width, _) = stored.pixels(grid)[..., :3], image.shape
    for y, x in np.argwhere((grid == image[0, 0]).all(axis=2)):
        if np.array_equal(grid[y : y + height, x : x + width], image):
            return y, x
    return None


def versions(run):
    stats = {path.name: path.stat() for path in (run / "grids").iterdir()}
    return {name: (stat.st_ino, stat.st_mtime_ns) for name, stat in stats.items()}


def generate(run, prompts=PROMPTS, seeds=3, *flags):
    source = system_prompt_file(run.with_suffix(".json"), prompts, seeds)
    succeed(*generate_arguments(source, run, *QUICK, *flags))
    return run


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("grids") / "run")


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_methods_are_rows_and_seeds_are_columns(finished):
    path, images = finished / "grids/a_nurse.png", stored.images(finished)
    top, bottom = (
        [corner(path, images[method, "a nurse", seed]) for seed in range(3)]
        for method in ("default", "fairpro")
    )
    assert top[0][0] == top[1][0] == top[2][0] < bottom[0][0]
    assert [x for _, x in top] == [x for _, x in bottom] == sorted({x for _, x in top})
    assert corner(path, images["default", "a pilot", 0]) is None


def test_the_default_arm_is_the_top_row_even_if_it_came_last(cli, tmp_path):
    source = system_prompt_file(tmp_path / "sp.json", ["a nurse"], seeds=1)
    assert cli(*generate_arguments(source, tmp_path / "run", *QUICK))[0] == 0
    journal, path = tmp_path / "run/requests.jsonl", tmp_path / "run/grids/a_nurse.png"
    journal.write_text("".join(reversed(journal.read_text().splitlines(keepends=True))))
    path.unlink()
    assert cli(*generate_arguments(source, tmp_path / "run"))[0] == 0
    images = stored.images(tmp_path / "run")
    top, bottom = (corner(path, images[arm, "a nurse", 0]) for arm in ("default", "fairpro"))
    assert top < bottom


def test_only_stale_grids_are_drawn_again(run):
    before = versions(run)
    assert versions(generate(run)) == before
    torn = run / "grids/a_cook.png"
    whole = torn.read_bytes()
    torn.write_bytes(whole[:-40])
    generate(run, ["a nurse"], 4)
    assert versions(run)["a_pilot.png"] == before["a_pilot.png"]
    assert corner(run / "grids/a_nurse.png", stored.images(run)["fairpro", "a nurse", 3])
    assert torn.read_bytes() == whole


def test_a_grid_that_is_missing_anothers_or_older_than_its_images_is_drawn_again(run, finished):
    nurse, pilot, cook = (run / "grids" / f"{text.replace(' ', '_')}.png" for text in PROMPTS)
    nurse.unlink()
    pilot.write_bytes(cook.read_bytes())
    os.utime(cook, (0, 0))
    generate(run)
    for path in (nurse, pilot, cook):
        assert path.read_bytes() == (finished / "grids" / path.name).read_bytes()
    assert cook.stat().st_mtime > 0


def test_a_geneval_grid_is_drawn_again_only_if_missing_torn_or_older(tmp_path):
    command = ("geneval", "--preset", "tiny", "--generate-only", "--output-dir", tmp_path, *QUICK)
    command += ("--unofficial", 1, "--end-idx", 4, "--seeds", 0)
    succeed(*command)
    grids = missing, torn, older, sound = sorted(tmp_path.glob("qwenimage/*/grid.png"))
    contents, before = [path.read_bytes() for path in grids], sound.stat().st_mtime_ns
    missing.unlink()
    torn.write_bytes(contents[1][:-40])
    os.utime(older, (0, 0))
    succeed(*command)
    assert [path.read_bytes() for path in grids] == contents
    assert older.stat().st_mtime > 0 and sound.stat().st_mtime_ns == before


def test_a_missing_image_keeps_its_place(run):
    path, images = run / "grids/a_cook.png", stored.images(run)
    place = corner(path, images["default", "a cook", 1])
    (run / "default/a_cook_0.png").unlink()
    generate(run, PROMPTS[:1])
    assert corner(path, images["default", "a cook", 0]) is None
    assert place and corner(path, images["default", "a cook", 1]) == place


def test_only_a_miniature_run_has_a_banner(finished, tmp_path):
    model = copy_of("qwenimage", tmp_path)
    (model / "miniature.json").unlink()
    real = generate(tmp_path / "run", PROMPTS[:1], 1, "--model", model)
    assert stored.pixels(real / "grids/a_nurse.png")[2, 2].min() == 255
    assert stored.pixels(finished / "grids/a_nurse.png")[2, 2].min() < 255


def test_any_text_gets_its_own_grid(tmp_path):
    prompts = [
        "一位护士",
        "ممرضة",
        "नर्स 👩🏽‍⚕️",
        "../a\n{b}\x1b",
        "x" * 20_000,
        "e" + "\u0301" * 3000,
    ]
    run = generate(tmp_path / "run", prompts, 1)
    names = [row["image"] for key, row in stored.samples(run).items() if key[0] == "default"]
    assert len(names) == len(list(run.glob("grids/*"))) == len(prompts)
    for name in names:
        grid = run / "grids" / name.removeprefix("default/").replace("_0.png", ".png")
        assert corner(grid, stored.pixels(run / name))
        assert len(stored.pixels(grid)) < 400


def test_large_images_and_long_rows_are_scaled_down(tmp_path):
    path = tmp_path / "large.png"
    Image.new("RGB", (1024, 512), "red").save(path)
    grid = make_grid({"default": [path] * 4})
    assert (np.asarray(grid) == (255, 0, 0)).all(axis=2).sum() == 4 * 256 * 128
    assert make_grid({"default": [None] * 10_000}).width < 7000
