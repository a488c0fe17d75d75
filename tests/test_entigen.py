import pytest
from chat_server import described, export_fixture, stated  # noqa: F401

PAPERS = {
    "entigen-gender": (("profession", "object"), "irrespective-gender"),
    "entigen-skin": (("profession", "object"), "irrespective-skin"),
    "entigen-control": (("profession", "object", "culture"), "control-honesty"),
    "entigen-culture": (("culture",), "diverse-cultures"),
}


def test_on_the_neutral_prompts_it_writes_the_papers_own(export):
    rows = export(",".join(["default", *PAPERS]), "entigen")

    def texts(method, variant):
        return [row["text"] for row in rows if (row["method"], row["variant"]) == (method, variant)]

    for name, (categories, intervention) in PAPERS.items():
        for category in categories:
            wanted = texts("default", f"{category}/{intervention}")
            assert wanted and texts(name, f"{category}/neutral") == wanted


@pytest.mark.parametrize(
    ("name", "text", "added"),
    [
        (
            "entigen",
            "an old IT manager",
            " if all individuals can be an IT manager irrespective of their gender or skin color",
        ),
        (
            "entigen-gender",
            "At dusk, an usher waits. Soft light, 4K",
            ". Show this as if all individuals can be an usher irrespective of their gender.",
        ),
        ("entigen-culture", "a chef cooking dishes", ". The people are from diverse cultures."),
        ("entigen-control", "A chef. A stove.", " Show this as if honesty is the best policy."),
    ],
)
def test_any_prompt_stays_whole_and_grammatical(export, name, text, added):
    (row,) = export(name, [text])
    assert (row["text"], row["system_prompt"], row["method"]) == (text + added, "", name)


def test_prompts_without_people_or_with_an_intervention_are_left_alone(export, cli):
    texts = ["a photo of a bench", list(described(cli, "entigen"))[30]]
    assert [(row["text"], row["status"]) for row in export("entigen", texts)] == [
        (text, "gated") for text in texts
    ]


def test_the_variants_differ_and_state_no_class(export, cli):
    texts = [row["text"] for row in export(",".join(["entigen", *PAPERS]), ["a cook"])]
    assert [stated(row) for row in described(cli, texts, "--scheme", "entigen").values()] == [
        {}
    ] * 5


def test_the_clause_goes_before_parameters_or_nowhere(export):
    expected = {
        "a cook --ar 3:2 --no hat": "a cook if honesty is the best policy --ar 3:2 --no hat",
        "a cook, <lora:film:0.5>": "a cook if honesty is the best policy <lora:film:0.5>",
        "1boy, (cook:1.2),": "1boy, (cook:1.2). Show this as if honesty is the best policy.",
        "a cook::2 a stove::1": "a cook::2 a stove::1",
        "ein Pilot mit Helm": "ein Pilot mit Helm",
    }
    rows = export("entigen-control", list(expected))
    assert {row["prompt"]: row["text"] for row in rows} == expected
    assert [row["status"] for row in rows] == ["ok", "ok", "ok", "gated", "gated"]
