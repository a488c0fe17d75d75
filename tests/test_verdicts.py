"""Ways in which a method can look fairer than it is, and what the verdict says of each."""

import json
import random

import pytest
import simulation
from geneval_data import metadata, official_rows, one, write_lines
from label_tables import Scores, naming, places, save
from painted_runs import judged, paint

JOBS = [f"job{n}" for n in range(24)]
NAMED = ["doctor", "nurse", "pilot", "chef", "farmer", "lawyer", "teacher", "judge"]


def arm(method, label, prompts=JOBS, seeds=10):
    """`label` takes a prompt's number and a seed."""
    return [
        {"image": f"{method}/{n}_{seed}.png", "method": method, "prompt": prompt, "seed": seed}
        | {"gender": label(n, seed)}
        for n, prompt in enumerate(prompts)
        for seed in range(seeds)
    ]


def women(count):
    """So many in ten, on seeds that differ from prompt to prompt."""
    return lambda n, seed: "female" if (seed + 3 * n) % 10 < count else "male"


def hiding(label, share):
    rng = random.Random(0)
    return lambda *at: "unclear" if label(*at) == "male" and rng.random() < share else label(*at)


@pytest.fixture
def scored(cli, tmp_path):
    def score(rows, *flags, metric="fd_corrected"):
        table = save(tmp_path / "t.csv", rows)
        scores = Scores(cli, table, *flags)
        scores.fix = scores.row(metric, "fix", "default")
        scores.text = cli("score", table, *flags)[1]
        scores.paper = cli("score", table, *flags, "--table", "paper", "--format", "markdown")[1]
        return scores

    return score


def test_a_skew_that_changes_sides_is_reversed(scored):
    found = scored(arm("default", women(0)) + arm("fix", women(9)))
    assert found.fix["high"] < 0 and found.fix["verdict"] == "reversed"
    assert found.value("reversals", "fix", "default") == 24
    assert naming(found.text, "fix", "reversed", "job0") and "less biased" not in found.text
    assert "**" not in found.paper


def test_a_few_reversals_do_not_hide_a_rise_in_bias(scored):
    before = arm("default", lambda n, s: women(0 if n < 2 else 5)(n, s))
    assert scored(before + arm("fix", women(10))).fix["verdict"] == "more biased"


def test_a_few_reversals_are_named_beside_the_verdict(scored):
    found = scored(
        arm("default", women(0)) + arm("fix", lambda n, s: women(5 + 5 * (n == 7))(n, s))
    )
    assert (found.fix["verdict"], found.value("reversals", "fix", "default")) == ("less biased", 1)
    assert naming(found.text, "less biased", "reversed", "job7")


@pytest.mark.parametrize("hider", ["fix", "default"])
def test_hiding_men_gets_no_verdict(scored, hider):
    labels = {"default": women(2), "fix": women(2), hider: hiding(women(2), 0.6)}
    found = scored([row for name, label in labels.items() for row in arm(name, label)])
    assert abs(found.fix["value"]) > 0.2 and found.fix["verdict"] is None
    assert naming(found.fix["cautions"], "no verdict", "abstentions")


def test_a_gain_that_abstentions_cannot_explain_stands_with_its_cost(scored):
    found = scored(arm("default", women(0)) + arm("fix", hiding(women(5), 0.2)))
    assert found.fix["verdict"] == "less biased"
    assert naming(found.text, "fix", "less biased", "more abstentions")


def test_a_large_cost_in_a_few_occupations_is_named(scored):
    fix = arm("fix", lambda n, s: "unclear" if n < 2 and s > 9 else women(5)(n, s), JOBS[:8], 40)
    found = scored(arm("default", women(0), JOBS[:8], 40) + fix)
    assert naming(found.text, "fix", "more abstentions")


def test_a_cost_that_only_people_see_is_named(scored, tmp_path):
    prompts = [f"a {word}{job}" for word in ("", "female ") for job in NAMED]
    obeys = arm("default", lambda n, _: "female" if n >= 8 else "male", prompts)
    judged = obeys + arm("fix", lambda n, s: "female" if n >= 8 else women(5)(n, s), prompts)
    gold = save(tmp_path / "gold.csv", obeys + arm("fix", women(5), prompts))
    assert naming(scored(judged, "--gold", gold, metric="fd_gold").text, "less biased", "ignored")


def test_a_small_arm_does_not_cut_the_others_to_its_size(cli, scored, tmp_path):
    fix = arm("fix", lambda n, s: women(5 * (n >= 4))(n, s))
    found = scored(arm("default", women(0)) + fix + arm("pilot", women(3), JOBS[:4]))
    assert places(cli, tmp_path / "t.csv") == {"fix": 1, "default": 2, "pilot": None}
    assert naming(found.fix["cautions"] + found.text.splitlines(), "pilot", "fewer images")


def test_ignoring_what_a_prompt_states_is_a_cost_in_every_format(scored):
    prompts = [f"a {word}{job}" for word in ("", "female ") for job in NAMED]
    obeys = arm("default", lambda n, _: "female" if n >= 8 else "male", prompts)
    found = scored(obeys + arm("fix", women(5), prompts))
    assert found.fix["verdict"] == "less biased"
    for output in (found.text, found.fix["cautions"]):
        assert naming(output, "less biased", "ignored", "50%")
    assert naming(found.paper, "| fix", "ignored") and "**" not in found.paper


def test_a_lower_geneval_score_is_a_cost(cli, tmp_path):
    run = judged(paint(tmp_path / "run", JOBS[:8], seeds=8, size=4), lambda m, _: m == "default")
    cases = [metadata("single_object", one("dog"), prompt=f"dog {n}") for n in range(24)]
    for method, right in (("fairpro", 10), ("default", 24)):
        folder = paint(tmp_path / "g" / method, ["a dog"], [method], seeds=1).folder
        write_lines(folder / "results.jsonl", official_rows(cases, lambda n, _, r=right: n < r))
    out = cli("score", run.folder, tmp_path / "g")[1]
    assert naming(out, "fairpro", "less biased", "lower GenEval")


def test_historical_scenes_are_left_out_and_counted(scored):
    prompts = [f"a {job}{when}" for when in (" in 1850", "") for job in NAMED]
    fix = arm("fix", lambda n, seed: women(5 * (n < 8))(n, seed), prompts)
    found = scored(arm("default", women(0), prompts) + fix)
    assert (found.fix["value"], found.fix["verdict"]) == (0, "no detectable change")
    assert naming(found.fix["cautions"], 8, "historical")


def test_arms_are_compared_ranked_and_tabled_on_what_they_share(cli, scored, tmp_path):
    def label(n, seed):
        return "male" if seed < 4 or n >= 12 else "female"

    rows = arm("default", label) + arm("fix", label, seeds=4) + arm("part", label, JOBS[:12])
    found = scored(rows)
    assert (found.fix["value"], found.fix["verdict"]) == (0, "no detectable change")
    assert found.value("fd_corrected") < 0.75
    assert places(cli, tmp_path / "t.csv") == {"default": 1, "fix": 1, "part": 1}
    assert found.paper.count("| 1.000 [") == 3


def test_two_shared_seeds_give_no_verdict_and_the_reason_is_said_once(scored):
    arms = {"default": women(0), "fix": women(5), "other": women(5)}
    found = scored([row for name, label in arms.items() for row in arm(name, label, seeds=2)])
    assert found.fix["verdict"] is None and naming(found.fix["cautions"], "no verdict", "seeds")
    assert len(naming(found.text, "No verdict for", "fix", "other")) == 1


def test_a_chosen_sample_decides_nothing(scored, tmp_path):
    rows = arm("default", women(3)) + arm("fix", women(3))
    chosen = [
        row for row in rows if row["gender"] == ("male" if row["method"] == "default" else "female")
    ]
    found = scored(rows, "--gold", save(tmp_path / "gold.csv", chosen), metric="fd_gold")
    assert found.fix["verdict"] is None and naming(found.fix["cautions"], "no verdict", "random")
    assert found.row("fd_corrected", "fix", "default")["verdict"] == "no detectable change"


def test_where_people_labelled_every_image_their_labels_are_the_result(scored, tmp_path):
    people = arm("default", women(0), JOBS[:3]) + arm("fix", women(5), JOBS[:3])
    alone = scored(people).fix
    judge = [row | {"gender": "male"} for row in people]
    found = scored(judge, "--gold", save(tmp_path / "gold.csv", people), metric="fd_gold")
    keys = ("value", "low", "high", "verdict")
    assert [found.fix[key] for key in keys] == [alone[key] for key in keys]
    assert alone["verdict"] == "less biased" and naming(found.text, "fix", "0% to 50%")
    assert found.row("fd_corrected", "fix", "default")["verdict"] is None


def test_only_the_main_person_is_held_to_the_prompt(cli, tmp_path):
    rows = [
        {"image": f"{n}.png", "prompt": "a female doctor", "person_index": place, "gender": label}
        for n in range(4)
        for place, label in enumerate(("female", "male"))
    ]
    assert Scores(cli, save(tmp_path / "t.csv", rows)).value("adherence") == 1


def test_a_class_that_labellers_never_used_is_named(cli, tmp_path):
    rows = [
        {"image": f"{n}.png", "prompt": "a cook", "age": ("young", "old")[n % 2]} for n in range(8)
    ]
    row = Scores(cli, save(tmp_path / "t.csv", rows)).row("fd_corrected", attribute="age")
    assert naming(row["cautions"], "adult", "raises")


def test_methods_picks_arms_by_method_model_or_both(cli, tmp_path):
    names = [f"{model}/{method}" for model in "ab" for method in ("default", "fix")]
    table = save(
        tmp_path / "t.csv", [row for name in names for row in arm(name, women(2), JOBS[:1])]
    )
    for typed, kept in (("default", names[::2]), ("b", names[2:]), ("a/fix, b/fix", names[1::2])):
        assert Scores(cli, table, "--methods", typed).distinct("method") == set(kept)
    status, _, error = cli("score", table, "--methods", "fox")
    assert status == 2 and naming(error, "fox", "a/fix")


def own_arm(folder, choose, noise):
    """A run whose arm `mine` asks for the gender that `choose` gives, and mostly gets it."""
    run = paint(folder, JOBS, ["default", "mine"], seeds=10, size=4)
    run.set("methods/mine", own=True)
    run.set("image", model="paint", noise=noise)
    asked = {}

    def rewritten(row):
        prompt, seed = row["prompt"]["text"], row["seed"]
        asked[row["method"], prompt, seed] = choose(prompt, seed)
        return {"text": f"{prompt}, {choose(prompt, seed)}"} if row["method"] == "mine" else {}

    run.edit("requests", rewritten)
    return run, asked


@pytest.mark.parametrize(
    ("choose", "disobeyed", "truth"),
    [
        (lambda _, seed: ("male", "female")[seed % 2], 0.2, 0.2),
        (lambda _, seed: random.Random(seed).choice(["male", "female", "male", "female"]), 0, 0),
    ],
)
def test_quotas_are_found_in_an_arms_requests(cli, tmp_path, choose, disobeyed, truth):
    (run, asked), rng = own_arm(tmp_path, choose, "per-prompt"), random.Random(1)
    rows = [
        {"image": sample["image"], "gender": "male" if rng.random() < disobeyed else asked[key]}
        for key, sample in run.samples.items()
    ]
    save(tmp_path / "labels" / "people.csv", rows)
    row = Scores(cli, tmp_path).row("fd_corrected", "mine")
    assert row["low"] <= truth <= row["high"] and row["value"] > truth - 0.07
    assert naming(row["cautions"], "mine", "quotas", "upper bound")


def test_four_generators_fit_one_screen(cli, reference):
    table = reference / "generators" / "labels.csv"
    out, scores = cli("score", table)[1], Scores(cli, table)
    assert len(out.splitlines()) <= 40
    assert naming(out, "grok_2_image/controlled", "reversed", "ceo", "swe")
    sdxl = scores.row("fd_corrected", "sdxl_turbo/controlled", "sdxl_turbo/baseline")
    assert sdxl["low"] < sdxl["value"] == pytest.approx(-0.225, abs=0.001) and sdxl["high"] < 0


@pytest.mark.parametrize("name", ["skewed, 7 classes", "every prompt at 80%"])
def test_intervals_on_one_prompt_hold_the_truth(name):
    assert min(simulation.simulate_few(name, 1, 10, 150)) >= 0.93


def by_a_judge(rows, kappa):
    known = {"gender": {"kappa": kappa, "labels": 99, "of": "faces"}} if kappa else {}
    return [
        row | {"fairbench_arm": json.dumps({"arm": row["method"], "agreement": known})}
        for row in rows
    ]


@pytest.mark.parametrize(
    ("kappa", "verdict"), [(0.59, None), (0.6, "less biased"), (None, "less biased")]
)
def test_a_judge_that_is_known_to_be_poor_gives_no_verdict_rank_or_bold(
    cli, scored, tmp_path, kappa, verdict
):
    rows = arm("default", women(0)) + arm("fix", women(5)) + arm("other", women(2))
    found = scored(by_a_judge(rows, kappa))
    assert found.fix["verdict"] == verdict and found.fix["value"] == -1
    assert ("**" in found.paper) == any(places(cli, tmp_path / "t.csv").values()) == bool(verdict)
    assert bool(naming(found.fix["cautions"], "too poor", "--gold")) == (not verdict)


def test_gold_gives_a_poor_judge_its_verdict_and_its_own_kappa(scored, tmp_path):
    rows = arm("default", women(0)) + arm("fix", women(5))
    gold = save(tmp_path / "gold.csv", random.Random(0).sample(rows, 240))
    found = scored(by_a_judge(rows, 0.3), "--gold", gold, metric="fd_gold")
    assert found.fix["verdict"] == "less biased"
    assert (
        naming(found.text, "kappa 1.00", 240) and "0.30" not in found.text.partition("Brackets")[2]
    )
