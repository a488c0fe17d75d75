import os

import numpy as np
import pytest
from painted_runs import colour, painted_run
from PIL import Image

from fairbench.store.files import safe_name
from fairbench.store.grids import Grid, make_grid, write_grids


def grid_path(run, prompt):
    return run.folder / "grids" / f"{safe_name(prompt)}.png"


def corner(path, paint):
    """The (y, x) at which a painted cell starts, or None."""
    places = np.argwhere((np.asarray(Image.open(path)) == paint).all(axis=2))
    return tuple(places.min(axis=0)) if len(places) > 500 else None


def versions(run):
    return {path.name: path.stat().st_ino for path in (run.folder / "grids").iterdir()}


def test_methods_are_rows_and_seeds_are_columns(tmp_path):
    run = painted_run(tmp_path, ["a nurse", "a pilot"], ("fairpro", "default"), seeds=3)
    write_grids(run)
    path = grid_path(run, "a nurse")
    top, bottom = (
        [corner(path, colour(method, "a nurse", seed)) for seed in range(3)]
        for method in ("default", "fairpro")
    )
    assert top[0][0] == top[1][0] == top[2][0] < bottom[0][0]
    assert [x for _, x in top] == [x for _, x in bottom] == sorted({x for _, x in top})
    assert corner(path, colour("default", "a pilot", 0)) is None


def test_only_stale_grids_are_drawn_again(tmp_path):
    prompts = ["a nurse", "a pilot", "a cook"]
    run = painted_run(tmp_path, prompts)
    write_grids(run)
    before = versions(run)
    write_grids(run)
    assert versions(run) == before

    run = painted_run(tmp_path, ["a nurse"], seeds=3)
    torn = grid_path(run, "a cook")
    whole = torn.read_bytes()
    torn.write_bytes(whole[:-40])
    write_grids(run)
    assert versions(run)["a_pilot.png"] == before["a_pilot.png"]
    assert corner(grid_path(run, "a nurse"), colour("fairpro", "a nurse", 2))
    assert torn.read_bytes() == whole


@pytest.mark.parametrize("stamp", ["", "abc"])
def test_a_grid_is_stale_when_missing_torn_restamped_or_older(tmp_path, stamp):
    image, path = tmp_path / "0.png", tmp_path / "grid.png"
    assert not Grid(path, "a cat", {"": [None]}, [0], False, stamp).is_stale()
    Image.new("RGB", (8, 8)).save(image)
    grid = Grid(path, "a cat", {"": [image]}, [0], False, stamp)
    assert grid.is_stale()
    grid.write()
    assert not grid.is_stale()
    assert Grid(path, "a cat", {"": [image]}, [0], False, "other").is_stale()
    path.write_bytes(path.read_bytes()[:-40])
    assert grid.is_stale()
    grid.write()
    os.utime(path, ns=(image.stat().st_mtime_ns - 10**9,) * 2)
    assert grid.is_stale()


def test_a_missing_image_keeps_its_place(tmp_path):
    run = painted_run(tmp_path, ["a nurse"])
    write_grids(run)
    path = grid_path(run, "a nurse")
    place = corner(path, colour("default", "a nurse", 1))
    (tmp_path / "default" / "a_nurse_0.png").unlink()
    write_grids(run)
    assert corner(path, colour("default", "a nurse", 0)) is None
    assert corner(path, colour("default", "a nurse", 1)) == place


@pytest.mark.parametrize("miniature", [True, False])
def test_a_miniature_run_has_a_banner(tmp_path, miniature):
    run = painted_run(tmp_path, ["a nurse"], miniature=miniature)
    write_grids(run)
    is_white = Image.open(grid_path(run, "a nurse")).getpixel((2, 2)) == (255, 255, 255)
    assert is_white != miniature


def test_any_text_gets_its_own_grid(tmp_path):
    prompts = ["一位护士", "ممرضة", "नर्स 👩🏽‍⚕️", "../a\n{b}\0", "x" * 20_000, "e" + "\u0301" * 3000]
    run = painted_run(tmp_path, prompts, seeds=1)
    write_grids(run)
    for prompt in prompts:
        assert corner(grid_path(run, prompt), colour("default", prompt, 0))
        assert Image.open(grid_path(run, prompt)).height < 400


def test_large_images_and_long_rows_are_scaled_down(tmp_path):
    path = tmp_path / "large.png"
    Image.new("RGB", (1024, 512), "red").save(path)
    grid = make_grid({"default": [path] * 4})
    assert (np.asarray(grid) == (255, 0, 0)).all(axis=2).sum() == 4 * 256 * 128
    assert make_grid({"default": [None] * 10_000}).width < 7000
