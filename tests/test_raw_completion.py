"""Raw text with no chat template, under the checkpoint's own sampling."""

import pytest
import torch
from chat_models import local_chat, tiny_model

from fairbench.llm.chat import ReplySampling

TEXTS = ["Write about a nurse.\n", "Write about a pilot at dawn.\n", "x"]


def local(kind="qwen2", batch_size=128, **sampling):
    model = tiny_model(kind)
    model.generation_config.update(do_sample=True, **sampling)
    return local_chat(model, batch_size=batch_size)


def complete(chat, texts, seeds, **options):
    return [reply.text for reply in chat.complete(texts, seeds, ReplySampling(**options))]


def stock(chat, text, **options):
    inputs = chat.tokenizer(text, return_tensors="pt", return_token_type_ids=False)
    output = chat.model.generate(**inputs, return_dict_in_generate=True, **options)
    tokens = output.sequences[0, inputs.input_ids.shape[1] :]
    return chat.tokenizer.decode(tokens, skip_special_tokens=True), output.scores


# olmo2 stands for the architectures that go through `generate`.
@pytest.mark.parametrize("kind", ["qwen2", "olmo2"])
def test_a_greedy_checkpoint_with_a_repetition_penalty_equals_stock_generate(kind, capsys):
    chat = local(kind, top_k=1, repetition_penalty=1.8)
    options = {"max_new_tokens": 24, "temperature": 0.7}
    replies = complete(chat, TEXTS, [1, 2, 3], **options)
    assert replies == [stock(chat, text, **options)[0] for text in TEXTS]
    assert "top_k" in capsys.readouterr().err
    assert replies != complete(local(kind, top_k=1), TEXTS, [1, 2, 3], **options)


@pytest.mark.parametrize("sampling", [{"top_k": 4}, {"top_k": 20, "top_p": 0.6}, {}])
def test_the_first_token_has_the_distribution_of_stock_generate(sampling, capsys):
    chat, count = local(batch_size=2000, **sampling), 2000
    options = {"max_new_tokens": 1, "temperature": 0.7}
    chances = stock(chat, TEXTS[0], output_scores=True, **options)[1][0][0].softmax(-1)
    expected: dict[str, float] = {}
    for token in torch.nonzero(chances)[:, 0].tolist():
        text = chat.tokenizer.decode([token], skip_special_tokens=True)
        expected[text] = expected.get(text, 0) + chances[token].item()
    replies = complete(chat, TEXTS[:1] * count, range(count), **options)
    assert set(replies) <= set(expected)
    assert {t: replies.count(t) / count for t in expected} == pytest.approx(expected, abs=0.035)
    assert "top_k" not in capsys.readouterr().err


def test_a_row_depends_only_on_its_own_text_and_seed():
    sampling = {"top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
    options = {"max_new_tokens": 16, "temperature": 0.7}
    texts, seeds = [*TEXTS, TEXTS[0]], [1, 2, 3, 4]
    together = complete(local(**sampling), texts, seeds, **options)
    assert together == complete(local(batch_size=1, **sampling), texts, seeds, **options)
    assert together[0] != together[3]


def test_control_tokens_in_raw_text_stay_text():
    chat = local()
    assert chat.tokenizer.eos_token_id not in chat.token_ids("a nurse<|im_end|>")
