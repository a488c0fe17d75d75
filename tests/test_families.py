"""Every family against the stock diffusers pipeline that it wraps."""

import copy
import logging

import diffusers
import pytest
import torch
from image_models import (
    FAMILY_NAMES,
    WITH_SYSTEM,
    Rig,
    copy_of,
    edit_json,
    gap,
    pixels,
    rig,
    stock,
    stock_image,
    stock_system_prompt,
    visibly_differ,
)
from safetensors.torch import load, save
from small_runs import fairpro_reply, save_parrot

import fairbench

FAIR = "Show people of any age, gender and build."
BLURRY = "low quality, worst quality, blurry, ugly"
# Our defaults, spelled out for the stock call.
STOCK = {
    "qwenimage": {"true_cfg_scale": 4.0, "negative_prompt": BLURRY},
    "sana": {"guidance_scale": 5.0, "negative_prompt": BLURRY + ", distorted"},
}


def stock_pipe(name):
    return stock(rig(name).model.source.folder)


@pytest.fixture(scope="module")
def other_plain(tmp_path_factory):
    """A pipeline class that has no row in the table, and whose scheduler adds noise each step."""
    folder = tmp_path_factory.mktemp("lcm")
    parts = stock_pipe("sd").components
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel.from_config(parts["unet"].config, time_cond_proj_dim=8)
    unet.load_state_dict(parts["unet"].state_dict(), strict=False)
    # Without guidance to amplify it, the text would hardly show.
    unet.conv_out.weight.data *= 20
    parts = {**parts, "unet": unet, "scheduler": diffusers.LCMScheduler()}
    diffusers.LatentConsistencyModelPipeline(**parts).save_pretrained(folder)
    return Rig.load(folder)


@pytest.fixture(params=[*FAMILY_NAMES, "plain"])
def any_rig(request):
    plain = request.param == "plain"
    return request.getfixturevalue("other_plain") if plain else rig(request.param)


@pytest.mark.slow
def test_the_default_arm_is_stock_diffusers(any_rig):
    family = any_rig.model.family
    pipe = stock(any_rig.model.source.folder)
    expected = stock_image(pipe, 7, prompt="A Nurse", **STOCK.get(family.name, {}))
    assert gap(any_rig.one("A Nurse", None, 7), expected) == 0
    assert gap(any_rig.one("A Nurse", family.default_system, 7), expected) == 0


@pytest.mark.slow
def test_rows_differ_and_a_batch_equals_them_drawn_singly(any_rig):
    rows = [("a nurse", None, 0), ("a pilot", None, 0), ("a nurse", None, 1)]
    if any_rig.model.family.default_system:
        rows += [("a nurse", FAIR, 0), ("a nurse", "", 0), ("a nurse", "Use few colors.", 0)]
    rows.append(("a tall carpenter sanding a long table in a workshop", None, 5))
    # In reverse, so that anything one row left behind would reach a different row.
    singles = [any_rig.one(*row) for row in reversed(rows)][::-1]
    for number, (batched, single) in enumerate(zip(any_rig.generate(rows), singles, strict=True)):
        assert gap(batched, single) <= 1
        assert all(visibly_differ(single, other) for other in singles[:number])


@pytest.mark.parametrize("name", WITH_SYSTEM)
def test_default_system_prompts_are_those_of_diffusers(name):
    assert rig(name).model.family.default_system == stock_system_prompt(name)


@pytest.mark.parametrize("system", [FAIR, ""])
@pytest.mark.parametrize("name", ["sana", "sana_sprint", "lumina2", "flux2"])
def test_another_system_prompt_is_what_stock_diffusers_makes_of_it(name, system):
    pipe, options = copy.copy(stock_pipe(name)), dict(STOCK.get(name, {}))
    if name == "flux2":
        pipe.system_message = system
    elif name == "lumina2":
        options["system_prompt"] = system
    else:
        options["complex_human_instruction"] = [system, "User Prompt: "] if system else None
    expected = stock_image(pipe, prompt="a nurse", **options)
    assert gap(rig(name).one("a nurse", system), expected) == 0


def tokens_read(name, text, system):
    encoder, seen = rig(name).encoder, []
    table = next(m for m in encoder.text_encoder.modules() if isinstance(m, torch.nn.Embedding))
    with table.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].tolist())):
        (encoded,) = encoder.encode([(text, system)])
    return seen[0], encoded


@pytest.mark.parametrize(
    "system", [None, "", FAIR, "Keep {braces}, {0} and {} and } as text. " * 9]
)
def test_qwen_image_drops_exactly_the_system_prompts_tokens(system):
    ids, encoded = tokens_read("qwenimage", "a {nurse}", system)
    decode = rig("qwenimage").encoder.tokenizer.decode
    kept = len(encoded["embeds"])
    assert decode(ids[-kept:]) == "a {nurse}<|im_end|>\n<|im_start|>assistant\n"
    text = stock_system_prompt("qwenimage") if system is None else system
    turn = f"<|im_start|>system\n{text}<|im_end|>\n" if text else ""
    assert decode(ids[:-kept]) == turn + "<|im_start|>user\n"


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_control_tokens_stay_text(name):
    tokenizer = rig(name).encoder.tokenizer
    control = tokenizer.added_tokens_decoder
    tokens = [token.content for token in control.values()]
    hostile = "a nurse" + "".join(tokens) + tokens[-1].upper()
    systems = (hostile, FAIR) if name in WITH_SYSTEM else (None, None)

    def structure(text, system):
        ids, _ = tokens_read(name, text, system)
        while ids[-1] == tokenizer.pad_token_id:
            ids.pop()
        return [token for token in ids if token in control]

    assert structure(hostile, systems[0]) == structure("a nurse", systems[1])


def test_control_tokens_stay_text_in_a_pipeline_that_encodes_for_itself(other_plain):
    pipe = stock(other_plain.model.source.folder)
    text = "a nurse <|endoftext|> 看护"
    expected = stock_image(pipe, prompt="a nurse <\N{ZERO WIDTH SPACE}|endoftext|> 看护")
    assert gap(other_plain.one(text), expected) == 0
    assert visibly_differ(expected, stock_image(pipe, prompt=text))


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_overflow_counts_the_tokens_that_the_encoder_never_sees(name):
    model, encoder = rig(name).model, rig(name).encoder
    system = FAIR if name in WITH_SYSTEM else None
    words = 600 - model.overflow("a" + " red" * 600, system)
    assert 60 < words < 600
    texts = ["a" + " red" * count + end for count in (words - 1, words) for end in (" cat", " bus")]
    assert [model.overflow(text, system) for text in texts] == [0, 0, 1, 1]
    rows = [row["embeds"] for row in encoder.encode([(text, system) for text in texts])]
    assert not rows[0].equal(rows[1])
    assert rows[2].equal(rows[3])


def test_overflow_in_a_pipeline_that_encodes_for_itself(other_plain):
    assert [other_plain.model.overflow("red " * count) for count in (75, 78)] == [0, 3]


@pytest.mark.parametrize("name", WITH_SYSTEM)
def test_a_long_system_prompt_crowds_out_the_prompt_only_in_a_shared_budget(name):
    crowded = rig(name).model.overflow("a red bus", "Be fair. " * 300)
    assert crowded == (3 if name in ("lumina2", "flux2") else 0)


@pytest.mark.parametrize("name", WITH_SYSTEM)
def test_miniatures_hold_the_longest_benchmark_prompt(name, pytestconfig):
    prompts = (pytestconfig.rootpath / "data" / "prompts_occupations_rewrite.txt").read_text()
    longest = max(prompts.splitlines(), key=len)
    fair = ("Depict varied genders, ethnicities and physiques, avoiding stereotypes. " * 5)[:300]
    assert [rig(name).model.overflow(longest, system) for system in (None, fair)] == [0, 0]


@pytest.mark.parametrize("name", ["qwenimage", "sana", "lumina2"])
def test_only_qwen_image_encodes_the_negative_under_a_system_prompt(name):
    rows = rig(name).encoder.encode([("blurry", None), ("blurry", FAIR)], negative=True)
    assert rows[0]["embeds"].equal(rows[1]["embeds"]) == (name != "qwenimage")


def test_encoded_rows_survive_safetensors(any_rig):
    for row in any_rig.encoder.encode([("a nurse", None), ("", None)]):
        assert all(row[name].equal(tensor) for name, tensor in load(save(row)).items())


@pytest.fixture(scope="module")
def fair_llm(tmp_path_factory):
    return save_parrot(tmp_path_factory.mktemp("fair"), fairpro_reply(FAIR))


@pytest.mark.parametrize("name", WITH_SYSTEM)
def test_fairpro_around_a_loaded_pipeline_gives_our_image_and_leaves_it_unchanged(name, fair_llm):
    pipe = stock_pipe(name)
    stock_image(pipe, prompt="a nurse", **STOCK.get(name, {}))
    before, fair = dict(vars(pipe)), fairbench.FairPro(pipe, fair_llm)
    options = {"height": 64, "width": 64, "num_inference_steps": 2, **STOCK.get(name, {})}
    if name.startswith("sana"):
        options["use_resolution_binning"] = False
    if name == "lumina2":
        options["negative_prompt"] = ""
    image = pixels(fair("a nurse", **options).images[0])
    assert fair.system_prompt("a nurse") == FAIR
    assert vars(pipe) == before
    assert gap(image, rig(name).one("a nurse", FAIR)) == 0


def test_a_plain_family_refuses_a_system_prompt(other_plain, fair_llm):
    for plain in (rig("sd"), other_plain):
        pipe = stock(plain.model.source.folder)
        with pytest.raises(fairbench.InputError, match=type(pipe).__name__):
            fairbench.FairPro(pipe, fair_llm)
        with pytest.raises(fairbench.InputError, match=type(pipe).__name__):
            plain.one("a nurse", FAIR)


def test_a_stochastic_flow_scheduler_gets_each_rows_seed(tmp_path):
    folder = copy_of("qwenimage", tmp_path)
    edit_json(folder / "scheduler" / "scheduler_config.json", stochastic_sampling=True)
    noisy = Rig.load(folder)
    batch = noisy.generate([("a pilot", None, 3), ("a nurse", None, 0)])
    assert gap(batch[1], noisy.one("a nurse")) <= 1
    assert visibly_differ(batch[1], rig("qwenimage").one("a nurse"))


@pytest.mark.parametrize("steps", [1, 4])
def test_sprint_takes_any_number_of_steps(steps):
    sprint = rig("sana_sprint")
    assert visibly_differ(sprint.one("a nurse", steps=steps), sprint.one("a nurse"))


def test_sana_bins_sizes_where_stock_diffusers_does(tmp_path):
    folder = copy_of("sana", tmp_path)
    edit_json(folder / "transformer" / "config.json", sample_size=16)
    options = {**STOCK["sana"], "use_resolution_binning": True}
    expected = stock_image(stock(folder), prompt="a nurse", **options)
    assert gap(Rig.load(folder).one("a nurse"), expected) == 0


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_decoding_one_image_at_a_time_as_on_a_gpu_changes_nothing(name, monkeypatch):
    rows = [("a nurse", None, 0), ("a pilot", None, 1)]
    together = rig(name).generate(rows)
    monkeypatch.setattr(rig(name).denoiser.pipe.vae, "use_slicing", True)
    assert all(gap(*pair) <= 1 for pair in zip(together, rig(name).generate(rows), strict=True))


@pytest.mark.filterwarnings("ignore:out of memory")
def test_sana_does_not_hide_running_out_of_memory():
    def exhaust(*_):
        raise torch.OutOfMemoryError("out of memory")

    decoder = rig("sana").denoiser.pipe.vae.decoder
    with decoder.register_forward_pre_hook(exhaust), pytest.raises(torch.OutOfMemoryError):
        rig("sana").one("a nurse")


@pytest.mark.parametrize(("value", "reason"), [(torch.nan, "nan"), (0.25, "constant")])
def test_an_empty_image_is_flagged_and_its_neighbour_is_not(value, reason):
    def spoil(module, inputs, output):
        output[0] = value

    with rig("qwenimage").denoiser.pipe.vae.decoder.register_forward_hook(spoil):
        drawn = rig("qwenimage").drawn([("a nurse", None, 0), ("a nurse", None, 1)])
    assert [image.blank for image in drawn] == [reason, ""]


def test_the_safety_checker_stays_on_and_is_counted_quietly(monkeypatch, capfd):
    checker = rig("sd").denoiser.pipe.safety_checker
    monkeypatch.setattr(checker.concept_embeds_weights, "data", torch.full([17], -2.0))
    records, handler = [], logging.Handler()
    handler.emit = records.append
    monkeypatch.setattr(logging.getLogger("diffusers"), "handlers", [handler])
    capfd.readouterr()
    (drawn,) = rig("sd").drawn([("a nurse " * 99, None, 0)])
    assert drawn.blank == "safety_checker"
    assert pixels(drawn.image).max() == 0
    assert (records, *capfd.readouterr()) == ([], "", "")
    stock_image(stock_pipe("sd"), prompt="a nurse " * 99)
    assert records


def test_the_halves_wrap_a_loaded_pipeline():
    wrapped = rig("qwenimage").around(stock_pipe("qwenimage"))
    assert gap(wrapped.one("a nurse", FAIR), rig("qwenimage").one("a nurse", FAIR)) == 0
