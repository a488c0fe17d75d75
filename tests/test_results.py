import hashlib
import json
import shutil

import numpy as np
import pytest
from label_tables import Scores, gender_rows, naming, save
from painted_runs import labelled, paint, prompt_of, scheme_file
from safetensors.numpy import save_file

PROMPTS = [
    prompt_of("a nurse", level=1, cluster="nurse"),
    prompt_of("a male nurse", level=2, cluster="nurse", stated={"gender": "male"}),
    prompt_of("a pilot", level=1, cluster="pilot"),
]


def settings(scheme="fairpro", **changes):
    document = scheme_file(scheme)
    return {"judge": "clip", "model": "a", "miniature": False, "scheme": document, **changes}


def judge(run, stem="clip", scheme="fairpro", **changes):
    """Every default image gets the first class; the other arms alternate by seed."""
    classes = list(scheme_file(scheme)["attributes"]["gender"]["classes"])

    def gender(method, seed):
        return classes[0 if method == "default" else seed % 2]

    run.set(f"labels/{stem}", **settings(scheme, **changes))
    return labelled(run, run.folder / "labels" / f"{stem}.csv", gender, digests=True, rater=stem)


def rate(run, path, label):
    return labelled(run, path, lambda *_: label)


def write_json(path, document):
    path.write_text(json.dumps(document))


@pytest.fixture
def run(tmp_path):
    return paint(tmp_path / "run", PROMPTS)


def refusal(cli, *arguments):
    status, out, err = cli("score", *arguments)
    assert (status, out) == (2, "")
    return err


def test_a_run_gives_its_scheme_context_quotas_and_warning(cli, tmp_path):
    run = paint(tmp_path / "run", PROMPTS, miniature=True)
    run.set("methods/fairpro", quotas=True)
    table = judge(run, scheme="entigen")
    for path in (run.folder, table):
        scores = Scores(cli, path)
        assert (scores.value("fd"), scores.value("fd", "fairpro", "default")) == (1, -1)
        assert scores.value("adherence", "fairpro", group="level=2") == 0.5
        assert naming(scores.notes, "miniature")
        assert naming(scores.notes, "fairpro", "quotas")
    for form in ("table", "markdown", "latex"):
        assert naming(cli("score", run.folder, "--format", form)[1], "miniature")


def test_a_narrower_scheme_rescores_a_judged_run(cli, run, tmp_path):
    table = judge(run)
    table.write_text(table.read_text() + "default/a_nurse_0.png,age,old\n")
    gender = {"classes": ["male", "female"], "target": {"male": 1, "female": 0}}
    write_json(tmp_path / "mine.json", {"attributes": {"gender": gender}})
    assert Scores(cli, run.folder, "--scheme", tmp_path / "mine.json").value("fd") == 0
    assert naming(Scores(cli, run.folder).notes, "clip.csv", "age", 5)


def test_several_label_files_need_a_choice_and_judges_never_merge(cli, run, tmp_path):
    assert "fairbench judge" in refusal(cli, run.folder)
    first, second = judge(run), judge(run, "vlm", "entigen")
    assert "--labels" in refusal(cli, run.folder)
    assert Scores(cli, run.folder, "--labels", "vlm.csv").value("fd") == 1
    assert Scores(cli, run.folder, "--scheme", "entigen").value("fd") == 1
    assert "clip.csv" in refusal(cli, run.folder, "--labels", first, second)
    rows = [
        row
        for rater in ("clip", "vlm")
        for row in gender_rows("default", "a nurse", 2, rater=rater, probabilities='{"male": 1}')
    ]
    assert naming(refusal(cli, save(tmp_path / "joined.csv", rows)), "joined.csv", "clip", "vlm")


def test_raters_files_merge_by_majority_and_take_their_context_from_the_run(cli, run, tmp_path):
    files = [
        rate(run, tmp_path / f"{n}.csv", label)
        for n, label in enumerate(["male", "female", "female"])
    ]
    scores = Scores(cli, run.folder, "--labels", *files, files[0])
    assert scores.value("signed_bias", "fairpro", group="level=1") == -1
    assert (scores.row("fd")["images"], scores.value("adherence")) == (4, 0)
    assert Scores(cli, run.folder, "--labels", *files[:2]).row("fd")["abstained"] == 4


def test_unlabelled_unknown_and_redrawn_images_do_not_pass_in_silence(cli, run, tmp_path):
    judge(run)
    by_hand = rate(run, tmp_path / "rater.csv", "male")
    assert not naming(Scores(cli, run.folder).notes, 12, "images")
    run = paint(run.folder, PROMPTS, seeds=3)
    assert naming(Scores(cli, run.folder).notes, 6, 18, "images")
    run.append("samples", [run.samples["default", "a nurse", 0] | {"sha256": "0" * 64}])
    (run.folder / "default/a_nurse_0.png").write_bytes(b"generated again")
    scores = Scores(cli, run.folder)
    assert naming(scores.notes, "clip.csv", "default/a_nurse_0.png")
    assert scores.row("fd")["images"] == 3
    notes = Scores(cli, run.folder, "--labels", by_hand).notes
    assert naming(notes, "rater.csv", "default/a_nurse_0.png")
    foreign = save(tmp_path / "other.csv", gender_rows("default", "a cook", 1))
    assert naming(
        refusal(cli, run.folder, "--labels", foreign), "other.csv", "default/a cook_0.png"
    )


def test_runs_with_one_folder_name_are_compared_on_shared_prompts(cli, tmp_path):
    first = paint(tmp_path / "qwen" / "output", PROMPTS)
    second = paint(tmp_path / "sana" / "output", [*PROMPTS[:2], "a cook"])
    judge(first)
    judge(second, model="b")
    scores = Scores(cli, first.folder, second.folder)
    assert {pair for pair in scores.distinct("method", "baseline") if pair[1]} == {
        ("qwen/output/fairpro", "qwen/output/default"),
        ("sana/output/default", "qwen/output/default"),
        ("sana/output/fairpro", "sana/output/default"),
    }
    assert scores.row("fd", "qwen/output/default")["images"] == 2
    assert naming(scores.notes, "qwen/output", 1, 3, "prompts")
    assert naming(scores.notes, "qwen/output", "sana/output", "model")
    chosen = Scores(cli, first.folder, second.folder, "--baseline", "sana/output/fairpro")
    assert chosen.distinct("baseline") == {None, "sana/output/fairpro"}
    assert str(first.folder) in refusal(cli, first.folder, first.folder)


def test_runs_that_cannot_be_compared_are_refused(cli, run, tmp_path):
    judge(run)
    other = paint(tmp_path / "other", PROMPTS)
    judge(other, scheme="entigen")
    assert "--scheme" in refusal(cli, run.folder, other.folder)
    table = save(tmp_path / "t.csv", gender_rows("default", "a cook", 2))
    assert naming(refusal(cli, run.folder, table), run.folder, table)


def test_a_table_written_outside_a_miniature_run_still_warns(cli, run, tmp_path):
    table = shutil.move(judge(run), tmp_path / "out.csv")
    stored = settings(images="run", miniature_images=True)
    write_json(tmp_path / "out.json", {"format": 1, "settings": stored})
    scores = Scores(cli, table)
    assert naming(scores.notes, "miniature")
    assert scores.value("fd", "fairpro") == 0


def test_one_image_name_under_two_methods_is_two_images(cli, tmp_path):
    rows = gender_rows("default", "a nurse", 2) + gender_rows("fairpro", "a nurse", 0, 2)
    renamed = [{**row, "image": row["image"][-5:]} for row in rows]
    scores = Scores(cli, save(tmp_path / "t.csv", renamed))
    assert (scores.value("signed_bias"), scores.value("signed_bias", "fairpro")) == (1, -1)
    assert naming(scores.notes, "t.csv", 2, "0.png")


def test_cells_left_empty_by_merging_are_refused(cli, tmp_path):
    first, second = gender_rows("fairpro", "a nurse", 2)
    no_prompt = save(tmp_path / "t.csv", [first, {**second, "prompt": ""}])
    assert naming(refusal(cli, no_prompt), "t.csv", "line 3", "prompt")
    no_method = save(tmp_path / "t.csv", [first, {**second, "method": ""}])
    assert naming(refusal(cli, no_method), "line 3", "method")
    assert Scores(cli, no_method, "--column", "method=method").distinct("method") == {
        "default",
        "fairpro",
    }


def test_each_person_counts(cli, tmp_path):
    rows = [
        {"image": "a", "prompt": "a cook", "gender": label, "person_index": index}
        for index, label in enumerate(["male", "female", "female", "female"])
    ]
    scores = Scores(cli, save(tmp_path / "t.csv", rows))
    assert (scores.value("fd"), scores.row("fd")["images"]) == (pytest.approx(0.5), 4)


def embed(run, table, model):
    """Default images lie along their prompt. The others lie at a cosine of 0.6, on either side."""
    texts = [prompt["text"] for prompt in PROMPTS]
    digests = (hashlib.sha256(json.dumps(text).encode()).hexdigest()[:16] for text in texts)
    vectors = {f"text-{digest}": [1, 0] for digest in digests}
    for (method, _, seed), sample in run.samples.items():
        vectors[sample["sha256"]] = [1, 0] if method == "default" else [0.6, 0.8 * (-1) ** seed]
    (folder := run.folder / "embeddings" / "clip").mkdir(parents=True)
    arrays = {key: np.array(vector, np.float32) for key, vector in vectors.items()}
    save_file(arrays, folder / "all.safetensors")
    index = {"format": 1, "model": {"model": model}, "vectors": "../embeddings/clip"}
    index |= {"images": run.digests, "prompts": texts}
    write_json(table.with_suffix(".alignment.json"), index)


def test_alignment_is_scored_and_compared_only_under_one_clip(cli, run, tmp_path):
    embed(run, judge(run), "a")
    scores = Scores(cli, run.folder)
    assert scores.value("clip_t", "fairpro", "default", None) == pytest.approx(-0.4)
    assert scores.value("image_similarity", "fairpro", None, None) == pytest.approx(0.36 - 0.64)
    other = paint(tmp_path / "other", PROMPTS)
    embed(other, judge(other), "b")
    scores = Scores(cli, run.folder, other.folder)
    assert scores.value("clip_t", "other/default", None, None) == 1
    assert scores.value("clip_t", "other/default", "run/default", None) is None
