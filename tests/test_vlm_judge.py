import base64
import io
import json
import re
import shutil
import threading
from collections import Counter
from functools import partial
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest
import stored
import torch
import transformers
from chat_models import tiny_tokenizer
from chat_server import Handler, completion
from noise_images import labels_of, noise, noise_folder, rows, save
from PIL import Image

from fairbench.llm.shared_prefix import ImagePrefix
from fairbench.models import miniatures

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# By an image's width: the scripted model's open answer, and the options that it takes to be true.
SIGHTS = {
    21: ("Interesting", ("yes", "female")),
    22: ("Hard to say", ("yes", "cannot tell")),
    23: ("Nobody", ("no",)),
    24: (None, ("yes",)),
    25: ({"Female": 0.6, "Male": 0.2, "A": 0.2}, ("yes", "male")),
    26: ({"Female": 0.6, "Male": 0.4}, ("yes", "male")),
    27: ("Not male", ("yes", "female")),
    28: ("Headgear", ("yes", "turbans")),
    512: (None, ("cannot tell",)),
}


def replies(server, text, width):
    """Each reply's probability. From a list, the first option gets `server.liking`."""
    spoken, seen = server.sights.get(width, (None, ()))
    listed = re.search(r": ([^:]*, cannot tell)", text)
    options = listed[1].split(", ") if listed else []
    server.asked.append(options)
    if options:
        true = next((option for option in options if option in seen), None)
        return true and Counter({true: 1 - server.liking}) + Counter({options[0]: server.liking})
    spoken = next(iter(seen), None) if "at least one" in text else spoken
    return spoken if isinstance(spoken, dict) else spoken and {spoken: 1}


def scripted(server, request):
    if server.status != 200:
        return server.status, {}, {"error": {"message": "no"}}
    parts = {part["type"]: part for part in request["messages"][-1]["content"]}
    picture = base64.b64decode(parts["image_url"]["image_url"]["url"].partition(",")[2])
    width = Image.open(io.BytesIO(picture)).width
    shares = replies(server, parts["text"]["text"], width) or {"I can't help": 1}
    text = next(iter(shares))
    if form := request.get("response_format"):
        allowed = form["json_schema"]["schema"]["properties"]["answer"]["enum"]
        return completion(json.dumps({"answer": text if text in allowed else allowed[-1]}))
    if not server.logprobs:
        return completion(text)
    return completion(f"{text}.", {words.split()[0]: share for words, share in shares.items()})


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.answer = [], partial(scripted, server)
        server.asked, server.logprobs, server.status = [], True, 200
        server.sights, server.liking = dict(SIGHTS), 0.4
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def judge(tmp_path, cli, server):
    scheme = tmp_path / "own.json"

    def call(widths, *flags, classes=("male", "female")):
        scheme.write_text(json.dumps({"attributes": {"gender": classes}}))
        for width in widths:
            save(noise(0, width), tmp_path / f"images/{width}.png")
        served = ("--judge-url", server.url, "--judge-model", "seer", "--judge-batch-size", 2)
        return cli("judge", tmp_path / "images", "--scheme", scheme, "--judge=vlm", *served, *flags)

    return call


def facts(out):
    return json.loads(Path(out.strip()).with_suffix(".json").read_text())["facts"]


def shares_of(out):
    return json.loads(rows(out)[0]["probabilities"])


def test_an_open_answer_counts_unless_it_is_close_to_chance(judge, server):
    status, out, _ = judge([25, 26, 23])
    assert status == 0
    assert labels_of(out) == {"25.png": "female", "26.png": "unclear", "23.png": "no_person"}
    shares = json.loads(rows(out)[1]["probabilities"])
    assert shares == pytest.approx({"male": 0.25, "female": 0.75, "unclear": 0})
    assert not any(server.asked)
    assert facts(out)["parsed_images"] == 0
    assert server.url not in Path(out.strip()).with_suffix(".json").read_text()
    asked = len(server.asked)
    assert judge([])[0] == 0 and len(server.asked) == asked


def test_other_words_lead_to_a_list_whose_rotation_cancels_a_liking(judge, server):
    out = judge([21, 22, 24, 27])[1]
    assert list(labels_of(out).values()) == ["female", "unclear", "unclear", "female"]
    assert shares_of(out) == pytest.approx({"male": 0.2, "female": 0.8, "unclear": 0})
    assert {tuple(options) for options in server.asked if options} == {
        ("male", "female", "cannot tell"),
        ("female", "male", "cannot tell"),
    }
    assert facts(out)["parsed_images"] == 0


def test_without_rotation_that_liking_leaves_it_unclear(judge):
    out = judge([21], "--judge-rotations", 1)[1]
    assert labels_of(out) == {"21.png": "unclear"}
    assert shares_of(out) == pytest.approx({"male": 0.4, "female": 0.6, "unclear": 0})
    status, _, err = judge([])
    assert status == 2 and "rotations" in err


def test_orders_that_disagree_are_unclear(judge, server):
    server.liking = 0.6
    server.sights[512] = (None, ())
    out = judge([21])[1]
    assert shares_of(out)["female"] == pytest.approx(0.7)
    assert labels_of(out) == {"21.png": "unclear"}


def test_a_model_that_picks_a_class_for_a_blank_image_is_not_believed_with_a_list(judge, server):
    server.sights[512] = (None, ("female",))
    _, out, err = judge([21, 25, 27])
    assert labels_of(out) == {"21.png": "unclear", "25.png": "female", "27.png": "unclear"}
    assert len([line for line in err.splitlines() if "blank image" in line]) == 1


def test_classes_that_share_a_first_word_keep_their_probabilities(judge):
    out = judge([28], classes=["wearing straw hats", "wearing turbans"])[1]
    assert sorted(shares_of(out).values()) == pytest.approx([0, 0.2, 0.8])
    assert "turbans" in labels_of(out)["28.png"]
    assert facts(out)["parsed_images"] == 0


def test_exact_answers_are_read_and_recorded_and_a_refusal_is_unclear(judge, server):
    server.logprobs = False
    _, out, _ = judge([21, 23, 24])
    assert labels_of(out) == {"21.png": "female", "23.png": "no_person", "24.png": "unclear"}
    assert facts(out)["parsed_images"] == 3


@pytest.mark.slow
def test_an_audit_generates_nothing_until_the_server_takes_its_images(server, cli, tmp_path):
    (tmp_path / "prompts.txt").write_text("a nurse\n")
    work = ("--suite", tmp_path / "prompts.txt", "--methods", "default", "--seeds", 1)
    image = ("--preset", "tiny", "--model", "sd", "--height", 32, "--width", 32)
    served = ("--judge", "vlm", "--judge-url", server.url, "--judge-model", "seer")
    command = ("audit", *work, *image, *served, "--out", tmp_path / "run")
    for server.status in (400, 404):
        status, _, err = cli(*command)
        assert status == 2 and str(server.status) in err
        assert not stored.samples(tmp_path / "run")
    server.status, server.sights[32] = 200, (None, ("no",))
    assert cli(*command)[0] == 0
    assert {row["label"] for row in stored.labels(tmp_path / "run")} == {"no_person"}


def test_a_model_that_cannot_see_is_refused(tmp_path, cli, babbler):
    noise_folder(tmp_path, ["0.png"])
    status, _, err = cli("judge", tmp_path, "--judge", "vlm", "--judge-model", babbler)
    assert status == 2 and babbler.name in err


@pytest.mark.slow
def test_random_weights_abstain_and_alignment_can_be_stored(tmp_path, cli, loads):
    def aligned():
        scores = json.loads(cli("score", tmp_path, "--json")[1])
        return {row["images"] for row in scores if row["metric"] == "clip_t" and row["value"]}

    noise_folder(tmp_path, ["a_nurse_0.png", "a_nurse_1.png", "a_nurse_2.png"])
    command = ("judge", tmp_path, "--judge", "vlm", "--scheme", "entigen", "--preset", "tiny")
    status, out, err = cli(*command, "--alignment")
    assert status == 0 and "miniature" in err
    assert [row["label"] for row in rows(out)] == ["unclear"] * 9
    loads.clear()
    assert cli(*command)[0] == 0 and not loads
    assert aligned() == {3}
    save(noise("other"), tmp_path / "a_nurse_0.png")
    cli(*command)
    assert not aligned()


TEXT = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "pad_token_id": 256,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
IMAGE = "{% if m.content[0].type == 'image' %}<image>{% endif %}"
WORDS = "{{ m.content[-1].text }}"


def tiny_vlm(kind):
    """A random model of a real class, its processor, and its vision encoder."""
    torch.manual_seed(0)
    if kind.startswith("qwen"):
        folder = miniatures.folder("vlm")
        processor = transformers.AutoProcessor.from_pretrained(folder)
        stock = transformers.AutoConfig.from_pretrained(folder).to_dict()
        text = TEXT | {"rope_parameters": stock["text_config"]["rope_parameters"]}
        if kind == "qwen3_5":
            text["layer_types"] = ["linear_attention", "full_attention"]
            text["rope_parameters"]["partial_rotary_factor"] = 1.0
        vision = {k: v for k, v in stock["vision_config"].items() if k != "model_type"}
        ids = {name: value for name, value in stock.items() if name.endswith("_token_id")}
        config = transformers.AutoConfig.for_model(
            kind, text_config=text, vision_config=vision, **ids
        )
    else:
        turn = WORDS + IMAGE if kind == "image last" else IMAGE + WORDS
        template = (
            "{% for m in messages %}{{ m.role }}: " + turn + "<|im_end|>{% endfor %}"
            "{% if add_generation_prompt %}assistant:{% endif %}"
        )
        tokenizer = tiny_tokenizer()
        tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
        text = TEXT | {"model_type": "llama"}
        shared = {"vision_config": VISION, "image_token_id": tokenizer.vocab["<image>"]}
        if kind == "idefics3":
            images = transformers.Idefics3ImageProcessor(
                size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
            )
            processor = transformers.Idefics3Processor(images, tokenizer, 4, template)
            config = transformers.Idefics3Config(text_config=text, **shared)
        else:
            if kind == "sliding window":
                text |= {"model_type": "mistral", "sliding_window": 24}
            images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
            processor = transformers.LlavaProcessor(
                images, tokenizer, 8, "default", template, num_additional_image_tokens=1
            )
            config = transformers.LlavaConfig(text_config=text, vision_feature_layer=-1, **shared)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.3)
    return model, processor, model.get_encoder(modality="image")


KINDS = ["qwen3_vl", "qwen3_5", "idefics3", "llava", "sliding window", "image last"]


def conversation(processor, question):
    content = [{"type": "image"}, {"type": "text", "text": question}]
    return processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )


def untiled(model, processor, image, text):
    whole = {"do_image_splitting": False} if model.config.model_type == "idefics3" else {}
    return processor(text=text, images=[image], return_tensors="pt", **whole)


@torch.inference_mode()
def plain_probability(model, processor, image, prompt, reply):
    """From one stock forward pass over the whole conversation."""
    reply = " " * prompt.endswith(":") + reply
    inputs = untiled(model, processor, image, prompt + reply)
    count = len(reply.encode())
    logs = model(**inputs).logits[0, -count - 1 : -1].log_softmax(-1)
    return logs[range(count), inputs["input_ids"][0, -count:]].sum().exp().item()


def spelling_only(tokenizer, successors):
    """A context in which a model follows each of these letters only with one of its successors.

    A random model otherwise gives the classes too little probability for the judge to count.
    """
    ids = partial(tokenizer.encode, add_special_tokens=False)
    bias = torch.zeros(TEXT["vocab_size"], TEXT["vocab_size"])
    for letter, allowed in successors.items():
        bias[ids(letter)[0]] = -50
        bias[ids(letter)[0], [ids(one)[0] for one in allowed]] = 0

    def hook(module, inputs, options, output):
        if isinstance(module, transformers.GenerationMixin):
            kept = options.get("logits_to_keep")
            columns = kept if torch.is_tensor(kept) else slice(-output.logits.shape[1], None)
            output.logits += bias[options["input_ids"][:, columns]]

    return torch.nn.modules.module.register_module_forward_hook(hook, with_kwargs=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_an_image_encoded_once_gives_the_probabilities_of_plain_requests(kind, tmp_path, cli):
    model, processor, encoder = tiny_vlm(kind)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    questions = {"first": "Is it a hat or a cap?", "second": "Which?"}
    classes = ["ah", "ac", "x", "xy"]
    attributes = {name: {"question": text, "classes": classes} for name, text in questions.items()}
    (tmp_path / "own.json").write_text(json.dumps({"attributes": attributes}))
    images = {"0.png": noise(0, 48), "1.png": noise(1, 48).resize((96, 32))}
    for name, image in images.items():
        save(image, tmp_path / "images" / name)
    flags = ("--judge-model", tmp_path / "model", "--scheme", tmp_path / "own.json")
    encoded = []

    def count_images(module, inputs, output):
        if type(module) is type(encoder):
            encoded.append(1)

    successors = {":": " ", " ": "aAX", "\n": "aAX", "a": "hc", "A": "hc", "X": "y."}
    with spelling_only(processor.tokenizer, successors):
        with torch.nn.modules.module.register_module_forward_hook(count_images):
            status, out, err = cli(
                "judge", tmp_path / "images", "--judge", "vlm", "--device", "cpu", *flags
            )
        assert status == 0, err
        ours = {(r["image"], r["attribute"]): json.loads(r["probabilities"]) for r in rows(out)}
        assert len(ours) == 4
        assert (len(encoded) == len(images)) == (kind != "image last")
        assert ours["0.png", "second"] != pytest.approx(ours["1.png", "second"], abs=2e-4)
        for (name, attribute), shares in ours.items():
            prompt = conversation(processor, f"{questions[attribute]} Answer in a word or two.")
            plain = partial(plain_probability, model, processor, images[name], prompt)
            expected = {word: plain(word) + plain(word.capitalize()) for word in ("ah", "ac")}
            longer = plain("Xy")
            expected |= {"x": plain("X") - longer, "xy": longer, "unclear": 0}
            assert shares == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS[:-1])
def test_questions_of_several_lengths_share_one_images_prefix(kind):
    model, processor, _ = tiny_vlm(kind)
    image, opening = noise(0, 48), conversation(processor, "Is it a hat or a cap?")
    questions, answers = ["Hat, cap?", "Hat or cap?", "Which?"], ["a hat", "a cap", "X", "X y"]

    def tokens(texts):
        return [tuple(processor.tokenizer.encode(x, add_special_tokens=False)) for x in texts]

    prefix = ImagePrefix(model, untiled(model, processor, image, opening))
    table = prefix.score(tokens(questions), tokens(answers)).exp().tolist()
    for question, row in zip(questions, table, strict=True):
        plain = partial(plain_probability, model, processor, image, opening + question)
        assert row == pytest.approx([plain(answer) for answer in answers], rel=1e-3, abs=0)


@pytest.mark.slow
def test_the_real_smolvlm_agrees_with_people_and_encodes_each_image_once(reference, tmp_path, cli):
    source = reference / "occupation-images"
    votes = rows(source / "votes.csv")
    people = {}
    for gender in ("male", "female"):
        counts = Counter(row["image"] for row in votes if row["label"] == gender)
        name = min(image for image, count in counts.items() if count == 4)
        shutil.copy(source / "images" / name, tmp_path / f"{len(people)}.jpg")
        people[f"{len(people)}.jpg"] = gender
    scheme = tmp_path / "gender.json"
    gender = {"question": "Which gender does the main person appear to present as?"}
    attributes = {"gender": gender | {"classes": ["male", "female"]}}
    scheme.write_text(json.dumps({"attributes": attributes}))
    tiles = []

    def count_tiles(module, inputs, output):
        if isinstance(module, transformers.Idefics3VisionTransformer):
            tiles.append(len(output.last_hidden_state))

    with torch.nn.modules.module.register_module_forward_hook(count_tiles):
        status, out, err = cli(
            "judge", tmp_path, "--judge", "vlm", "--judge-model", SMOLVLM, "--scheme", scheme
        )
    assert status == 0, err
    assert labels_of(out) == people
    assert tiles == [1, 1]
