"""Tiny random chat models of the real classes, with a byte-level tokenizer."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
NO_SYSTEM_ROLE = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
) + CHATML
DROPS_SYSTEM = CHATML.replace("in messages", "in messages if m.role != 'system'")

_SIZES = {
    "vocab_size": 259,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "max_position_embeddings": 4096,
    "bos_token_id": None,
    "pad_token_id": 256,
    "eos_token_id": 258,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_EXTRAS = {
    "gemma2": {
        "head_dim": 8,
        "sliding_window": 24,
        "query_pre_attn_scalar": 8,
        "attn_logit_softcapping": 2.0,
        "tie_word_embeddings": False,
    },
    "mistral": {"sliding_window": 24},
    "qwen3": {"head_dim": 8},
}
_VISION = {
    "qwen2_vl": {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2},
    "qwen2_5_vl": {"depth": 1, "hidden_size": 16, "out_hidden_size": 32, "num_heads": 2},
}


def tiny_tokenizer(template=CHATML):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<|endoftext|>",
        eos_token="<|im_end|>",
        chat_template=template,
    )


def tiny_model(kind="qwen2"):
    kind = kind.removesuffix("_text")
    torch.manual_seed(0)
    if kind in _VISION:
        config = transformers.AutoConfig.for_model(
            kind, text_config={**_SIZES, "rope_parameters": {**_MROPE}}, vision_config=_VISION[kind]
        )
        return transformers.AutoModelForImageTextToText.from_config(config).eval()
    config = transformers.AutoConfig.for_model(kind, **_SIZES, **_EXTRAS.get(kind, {}))
    # Older transformers leave out gemma-2's soft cap in their default attention.
    attention = {"attn_implementation": "eager"} if kind == "gemma2" else {}
    return transformers.AutoModelForCausalLM.from_config(config, **attention).eval()


def local_chat(model, tokenizer=None, **options):
    """The package's decoder around a loaded model, for testing its algorithms."""
    from fairbench.llm.chat import ChatOptions
    from fairbench.llm.local import LocalChat

    return LocalChat(model, tokenizer or tiny_tokenizer(), ChatOptions("tiny", **options))


def save_cued_chat(folder, cues, after=None):
    """A model whose weights hold set replies, and which otherwise babbles.

    `cues` maps a Jinja condition on `messages` to a reply. The chat template ends with a token
    for the first condition that holds, after which the reply is one token, and then the end.
    `after` maps the last character of a reply's filled-in opening to the rest of the reply.
    """
    marks = [f"<cue{number}>" for number in range(len(cues))]
    choice = "".join(f"{{% elif {when} %}}{mark}" for when, mark in zip(cues, marks, strict=True))
    tokenizer = tiny_tokenizer(CHATML + "{% if false %}" + choice + "{% endif %}")
    replies = dict(zip(marks, cues.values(), strict=True)) | (after or {})
    tokenizer.add_tokens([*marks, *replies.values()])
    steps = [*replies.items(), *((reply, tokenizer.eos_token) for reply in replies.values())]
    model = tiny_model("llama").requires_grad_(False)
    model.config.max_position_embeddings = 16384
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    read, written = model.get_input_embeddings().weight, model.lm_head.weight
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    # Each step has a channel to itself, which leads from its token to the next.
    read[:, : len(steps)] = written[:, : len(steps)] = 0
    for channel, step in enumerate(steps):
        token, following = tokenizer.convert_tokens_to_ids(list(step))
        read[token] = 0
        read[token, channel], written[following, channel] = 1, 10
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_tiny_chat(folder, kind="qwen2"):
    model = tiny_model(kind)
    model.config.max_position_embeddings = 16384
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
