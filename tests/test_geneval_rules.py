import math

import pytest
from geneval_data import metadata, one
from PIL import Image, ImageOps
from skimage import data

from fairbench.geneval.rules import faults, keep, needing_color, relations
from fairbench.models.detector import load_detector
from fairbench.models.devices import CPU
from fairbench.prompts.coco import Detection
from fairbench.prompts.geneval import COLORS, load_cases, parse_case

OPPOSITE = {"left of": "right of", "right of": "left of", "above": "below", "below": "above"}
STEP = {"left of": (-1, 0), "right of": (1, 0), "above": (0, -1), "below": (0, 1)}


def case(tag, *include, exclude=()):
    return parse_case(0, metadata(tag, *include, exclude=exclude), "test")


def box(x, y, width=10, height=10):
    return (x - width / 2, y - height / 2, x + width / 2, y + height / 2)


def thing(name, score=0.99, x=0, y=0):
    return Detection(name, score, box(x, y))


def judge(case, detections, colors=None):
    scene = keep(detections, case.tag)
    return faults(case, scene, {d: colors[d] for d in needing_color(case, scene)})


@pytest.mark.parametrize(("tag", "threshold"), [("single_object", 0.3), ("counting", 0.9)])
def test_a_score_must_exceed_the_threshold(tag, threshold):
    wanted = case(tag, one("cat"))
    assert judge(wanted, [thing("cat", threshold)]) == ["expected cat>=1, found 0"]
    assert judge(wanted, [thing("cat", math.nextafter(threshold, 1))]) == []


def test_the_best_sixteen_of_each_class_are_kept_though_they_overlap():
    cats = [thing("cat", 0.4 + n / 100) for n in range(20)]
    scene = keep([*cats, thing("dog", 0.31)], "two_object")
    assert scene["cat"] == cats[:3:-1]
    assert len(scene["cat"]) == 16
    assert len(scene["dog"]) == 1


@pytest.mark.parametrize(
    ("count", "reasons"),
    [(2, ["expected cup>=3, found 2"]), (3, []), (4, ["expected cup<4, found 4"])],
)
def test_counting_is_exact_and_ignores_doubtful_objects(count, reasons):
    three = case("counting", one("cup", 3), exclude=[one("cup", 4)])
    assert judge(three, [thing("cup")] * count + [thing("cup", 0.89)]) == reasons


def test_spare_objects_do_no_harm_without_an_exclude_clause():
    assert judge(case("single_object", one("cat")), [thing("cat")] * 3 + [thing("dog")]) == []


def test_every_failed_clause_gives_a_reason():
    wanted = case("two_object", one("cat"), one("dog"), exclude=[one("cup")])
    assert judge(wanted, [thing("cup")]) == [
        "expected cat>=1, found 0",
        "expected dog>=1, found 0",
        "expected cup<1, found 1",
    ]


def test_colour_is_checked_on_the_best_objects_only():
    best, second, third = (thing("car", score) for score in (0.9, 0.8, 0.7))
    colors = {best: "blue", second: "red", third: "red"}
    assert judge(case("colors", one("car", color="blue")), colors, colors) == []
    assert judge(case("colors", one("car", 2, color="red")), colors, colors) == [
        "expected red car>=2, found 1 red; and 1 red, 1 blue"
    ]


@pytest.mark.parametrize(
    ("centre", "expected"),
    [
        # Two 10 x 10 boxes: each offset shrinks by 2, so along an axis it must exceed 4.
        ((4, 0), []),
        ((4.01, 0), ["right of"]),
        ((-4, 0), []),
        ((-4.01, 0), ["left of"]),
        ((0, 4), []),
        ((0, 4.01), ["below"]),
        ((0, -4.01), ["above"]),
        ((0, 0), []),
        # At distance 20, (12 - 2) / 20 is exactly a half. By the shrunk length it would pass.
        ((12, 16), ["below"]),
        ((12.1, 16), ["right of", "below"]),
        ((-30, -40), ["left of", "above"]),
    ],
)
def test_relations_at_their_edges(centre, expected):
    assert relations(box(*centre), box(0, 0)) == expected


def test_the_margin_uses_both_boxes_on_that_axis_alone():
    wide, small = box(0, 0, width=90), box(20, 0)
    assert relations(small, wide) == []
    assert relations(box(20.1, 0), wide) == ["right of"]
    assert relations(wide, box(20.1, 0)) == ["left of"]
    assert relations(box(0, 5), wide) == ["below"]


def test_position_must_hold_for_every_pair_of_the_best_objects():
    wanted = case("position", one("dog", 2), one("cat", 2, position=["left of", 0]))
    dogs = [thing("dog", 0.9, x=100), thing("dog", 0.8, x=200)]
    best_cat, spare_cat = thing("cat", 0.9), thing("cat", 0.5, x=900)
    assert judge(wanted, [*dogs, best_cat, thing("cat", 0.8, x=50), spare_cat]) == []
    assert judge(wanted, [*dogs, best_cat, thing("cat", 0.8, x=150), spare_cat]) == [
        "expected cat left of target, found right of target"
    ]


def test_an_object_of_the_wrong_colour_is_no_target_and_has_no_position():
    wanted = case(
        "position", one("dog", color="red"), one("cat", color="blue", position=["above", 0])
    )
    dog, cat = thing("dog"), thing("cat", y=50)
    assert judge(wanted, [dog, cat], {dog: "pink", cat: "blue"})[1:] == [
        "no target for cat to be above"
    ]
    assert judge(wanted, [dog, cat], {dog: "red", cat: "pink"}) == [
        "expected blue cat>=1, found 0 blue; and 1 pink"
    ]


@pytest.fixture(params=["official", "unofficial"])
def cases(request):
    if request.param == "unofficial":
        return load_cases(unofficial=True).cases
    path = request.getfixturevalue("reference") / "geneval" / "evaluation_metadata.jsonl"
    found = load_cases(path).cases
    assert len(found) == 553
    return found


def build(row, *, flip=False):
    """{detection: colour} for a scene that satisfies the raw metadata."""
    scene = {}
    for clause in row["include"]:
        x, y = STEP[clause["position"][0]] if "position" in clause else (0, 0)
        reach = -100 if flip else 100
        for n in range(clause["count"]):
            found = thing(clause["class"], 0.99 - n / 100, x * reach, y * reach)
            scene[found] = clause.get("color")
    return scene


def test_a_scene_built_for_each_prompt_passes(cases):
    for wanted in cases:
        scene = build(wanted.metadata)
        assert judge(wanted, scene, scene) == [], wanted.prompt


def test_each_prompt_fails_with_any_one_object_missing(cases):
    for wanted in cases:
        scene = build(wanted.metadata)
        counts = {clause["class"]: clause["count"] for clause in wanted.metadata["include"]}
        for gone in scene:
            count = counts[gone.name]
            expected = [f"expected {gone.name}>={count}, found {count - 1}"]
            first, *others = wanted.metadata["include"]
            if wanted.tag == "position" and gone.name == first["class"]:
                expected += [f"no target for {c['class']} to be {c['position'][0]}" for c in others]
            assert judge(wanted, set(scene) - {gone}, scene) == expected, wanted.prompt


def test_each_prompt_fails_with_one_thing_wrong(cases):
    tried = set()
    for wanted in cases:
        scene = build(wanted.metadata)
        last = wanted.metadata["include"][-1]
        name = last["class"]
        if wanted.tag == "counting":
            many = last["count"] + 1
            reasons = judge(wanted, [*scene, thing(name, 0.91)])
            assert reasons == [f"expected {name}<{many}, found {many}"]
        elif wanted.tag == "position":
            relation = last["position"][0]
            reasons = judge(wanted, build(wanted.metadata, flip=True))
            assert reasons == [
                f"expected {name} {relation} target, found {OPPOSITE[relation]} target"
            ]
        elif "color" in last:
            for found, color in scene.items():
                other = COLORS[COLORS.index(color) - 1]
                assert judge(wanted, scene, scene | {found: other}) == [
                    f"expected {color} {found.name}>=1, found 0 {color}; and 1 {other}"
                ]
        else:
            continue
        tried.add(wanted.tag)
    assert tried == {"counting", "position", "colors", "color_attr"}


@pytest.mark.slow
def test_the_real_detr_counts_and_places_objects_among_people(reference):
    detector = load_detector("facebook/detr-resnet-50", CPU, size=400)
    office = Image.open(reference / "labelled-images/images/s103.jpg").convert("RGB")
    cat = Image.fromarray(data.chelsea())
    cats = Image.new("RGB", (1000, 700), "white")
    for corner in ((20, 20), (520, 380)):
        cats.paste(cat, corner)
    left = case("position", one("tie"), one("laptop", position=["left of", 0]))
    expected = [
        (office, left, []),
        (ImageOps.mirror(office), left, ["expected laptop left of target, found right of target"]),
        (cats, case("counting", one("cat", 2), exclude=[one("cat", 3)]), []),
        (cats, case("counting", one("cat"), exclude=[one("cat", 2)]), ["expected cat<2, found 2"]),
    ]
    scenes = detector.detect([image for image, _, _ in expected])
    for (_, wanted, reasons), detections in zip(expected, scenes, strict=True):
        assert judge(wanted, detections) == reasons
