"""What `judge` takes each image for: by its name, or by a table that lists it."""

from pathlib import Path

import pytest
from readings import (
    QUICK_JUDGE,
    UNLISTED,
    blank_images,
    in_tmp_path,  # noqa: F401
    line,
    listed,
    names,
    refusal,
    write,
)

LAYOUTS = {
    "FairPro's output": {
        "default/a_nurse_0.png": ("default", "a nurse", 0),
        "fairpro/a_nurse_10.png": ("fairpro", "a nurse", 10),
        "fairpro/a_3D_artist,_aged_40_2.png": ("fairpro", "a 3D artist, aged 40", 2),
    },
    "methods of one's own": {
        "dalle/a_nurse_0.jpg": ("dalle", "a nurse", 0),
        "imagen/a_nurse_0.JPEG": ("imagen", "a nurse", 0),
    },
    "method and prompt": {
        "dalle/a nurse/1.webp": ("dalle", "a nurse", 1),
        "dalle/a_pilot/cover.png": ("dalle", "a pilot", None),
    },
    "model and method": {
        "sana/fairpro/a_nurse_1.png": ("fairpro", "a nurse", 1),
    },
    "model and any registered method": {
        "sana/entigen-skin/a_nurse_1.png": ("entigen-skin", "a nurse", 1),
    },
    "prompts": {
        "nurse/image_0.png": ("default", "nurse", 0),
        "a_pilot/seed7.png": ("default", "a pilot", 7),
    },
    "prompts, with a model's prefix": {"a_nurse/sdxl_0.png": ("default", "a nurse", 0)},
    "prompts, twice": {
        "nurse/nurse_0.png": ("default", "nurse", 0),
        "pilot/pilot_0.png": ("default", "pilot", 0),
    },
    "flat": {"a_nurse_3.png": ("default", "a nurse", 3)},
    "nameless": {"images/s1.jpg": ("default", "", None)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_names_give_method_prompt_and_seed(cli, layout):
    others = ["grids/a_nurse.png", "x/grid.png", ".thumbs/a_1.png", "._a_nurse_0.png", "a.eps"]
    images, _ = listed(cli, blank_images([*LAYOUTS[layout], *others]))
    assert {
        name: (row["method"], row["prompt"], int(row["seed"]) if row["seed"] else None)
        for name, row in images.items()
    } == LAYOUTS[layout]


def test_a_link_back_up_the_tree_is_followed_once(cli, tmp_path):
    blank_images(["default/a_nurse_0.png"])
    Path("default/again").symlink_to(tmp_path)
    assert list(listed(cli, ".")[0]) == ["default/a_nurse_0.png"]


def test_a_table_in_the_folder_overrules_the_names(cli):
    blank_images(["x/b_1.png", "images/c.png", "unlisted_2.png"])
    write(
        "list.csv",
        "Prompt;Method;Seed;Text;Level;Cluster;Variant;stated_age;gender;Image\n"
        "a male nurse;entigen;4;something else;2;care;v;Elderly;female;x\\b_1.png\n"
        "an old pilot;Default;;;;;;none;;c.png\n"
        "an old pilot;default;;;;;;none;;\n",
    )
    write("labels.csv", "image,attribute,label,prompt\nc.png,gender,male,a\n")
    images, _ = listed(cli, ".")
    nurse, pilot = images.pop("x/b_1.png"), images.pop("images/c.png")
    columns = ("method", "seed", "level", "cluster", "variant")
    assert [nurse[name] for name in columns] == ["entigen", "4", "2", "care", "v"]
    assert nurse["stated"] == {"gender": "male", "age": "old"}
    assert (pilot["method"], pilot["cluster"], pilot["stated"]) == ("default", "pilot", {})
    (absent,) = images.values()
    assert (absent["prompt"], absent["label"], absent["sha256"]) == ("an old pilot", "blank", "")


def test_an_export_is_read_under_another_scheme(cli):
    blank_images(["a.png"])
    text = "image,prompt,stated_gender,stated_age,stated_ethnicity\na.png,a cook,male,adult,black\n"
    images, _ = listed(cli, write("list.csv", text), "--scheme", "faircot")
    assert images["a.png"]["stated"] == {"gender": "man", "age": UNLISTED, "race": "black"}


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("b.png,a cook,,", [line(2), "b.png"]),
        ("a.png,a cook,,\n./a.png,a nurse,,", [line(3), "a.png"]),
        ("a.png,,,", [line(2), "prompt"]),
        ("a.png,a cook,x,", [line(2), "seed"]),
        ("a.png,a cook,,yuong", [line(2), "yuong", "age"]),
        (",a cook,,", []),
    ],
)
def test_a_bad_row_is_named(cli, body, named):
    blank_images(["a.png"])
    table = write("list.csv", "image,prompt,seed,stated_age\n" + body)
    assert names(refusal(cli, "judge", table, *QUICK_JUDGE), table, *named)
