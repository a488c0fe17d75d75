"""Miniature diffusers pipelines. Prompt, system prompt and seed each change their images."""

import gzip
import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from fairbench.images.families import FAMILIES
from fairbench.models.hub import loading_pipeline
from fairbench.store.files import DATA

_WIDTH = 32
_BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
_LAYERS = {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "num_attention_heads": 2}
_DECODER = {**_LAYERS, "num_key_value_heads": 1, "num_hidden_layers": 2}
_VAE = {
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "block_out_channels": (4, 4, 8, 8),
    "layers_per_block": 1,
    "latent_channels": 4,
    "norm_num_groups": 2,
}
_TEXT = "(m.content if m.content is string else m.content | map(attribute='text') | join)"
_CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + TEXT + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
).replace("TEXT", _TEXT)
_ROPE = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
# Runs know a miniature by its files, so no other family's system prompt may join the vocabulary.
_IN_VOCABULARY = ("qwenimage", "sana", "sana_sprint", "lumina2", "flux2", "sd")
_MISTRAL = (
    "<s>{% for m in messages %}{% if m.role == 'system' %}[SYSTEM_PROMPT]{{ TEXT }}[/SYSTEM_PROMPT]"
    "{% elif m.role == 'user' %}[INST]{{ TEXT }}[/INST]{% else %}{{ TEXT }}</s>{% endif %}"
    "{% endfor %}"
).replace("TEXT", _TEXT)


def _qwen_vl(layers: int = 2) -> dict[str, Any]:
    special = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
    special += ["<|image_pad|>", "<|video_pad|>"]
    tokenizer = _byte_tokenizer(special, eos_token="<|im_end|>", chat_template=_CHATML)
    start, end, image, video = tokenizer.convert_tokens_to_ids(special[2:])
    config = transformers.Qwen2_5_VLConfig(
        text_config={
            **_DECODER,
            **_token_ids(tokenizer),
            "rope_parameters": dict(_ROPE),
            "num_hidden_layers": layers,
        },
        vision_config={
            "depth": 1,
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_heads": 1,
            "out_hidden_size": _WIDTH,
        },
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    )
    encoder = transformers.Qwen2_5_VLForConditionalGeneration(config)
    return {"tokenizer": tokenizer, "text_encoder": encoder}


def build_qwenimage(folder: Path) -> None:
    pipe = diffusers.QwenImagePipeline(
        **_qwen_vl(),
        transformer=diffusers.QwenImageTransformer2DModel(
            in_channels=16,
            out_channels=4,
            num_layers=2,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=_WIDTH,
            axes_dims_rope=(4, 6, 6),
        ),
        vae=diffusers.AutoencoderKLQwenImage(
            base_dim=4,
            z_dim=4,
            dim_mult=[1, 1, 2, 2],
            num_res_blocks=1,
            latents_mean=[0.0] * 4,
            latents_std=[1.0] * 4,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
    )
    for block in pipe.transformer.transformer_blocks:
        torch.nn.init.constant_(block.img_mod[1].bias, 0.5)
    for module in pipe.vae.modules():
        if isinstance(module, torch.nn.Conv3d):
            # For a still image, two thirds of each kernel meet padding.
            module.weight.data *= 3
    _save(pipe, folder)


def build_qwenimage21(folder: Path) -> None:
    tokenizer = _qwen_vl()["tokenizer"]
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    config = transformers.Qwen3VLConfig(
        text_config={
            **_DECODER,
            **_token_ids(tokenizer),
            "head_dim": 16,
            "rope_parameters": dict(_ROPE),
        },
        vision_config={**vision, "out_hidden_size": _WIDTH, "deepstack_visual_indexes": []},
    )
    sizes = {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2}
    pipe = diffusers.QwenImage21Pipeline(
        processor=_qwen_processor(
            transformers.Qwen3VLProcessor, tokenizer, transformers.Qwen3VLVideoProcessor()
        ),
        text_encoder=transformers.Qwen3VLForConditionalGeneration(config),
        transformer=diffusers.QwenImage21Transformer2DModel(
            in_channels=4, out_channels=4, context_in_dim=_WIDTH, axes_dims_rope=(4, 6, 6), **sizes
        ),
        vae=diffusers.AutoencoderKLQwenImage21(
            base_dim=4,
            decoder_base_dim=4,
            z_dim=4,
            dim_mult=[1, 1, 1, 1, 1],
            num_res_blocks=1,
            latents_mean=[0.0] * 4,
            latents_std=[1.0] * 4,
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
    )
    _save(pipe, folder)


def build_hunyuanimage(folder: Path) -> None:
    glyphs = transformers.T5Config(
        vocab_size=384, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2
    )
    pipe = diffusers.HunyuanImagePipeline(
        # The pipeline reads the hidden state of the third layer from the end.
        **_qwen_vl(layers=4),
        tokenizer_2=transformers.ByT5Tokenizer(),
        text_encoder_2=transformers.T5EncoderModel(glyphs),
        transformer=diffusers.HunyuanImageTransformer2DModel(
            in_channels=4,
            out_channels=4,
            num_attention_heads=2,
            attention_head_dim=16,
            num_layers=1,
            num_single_layers=1,
            num_refiner_layers=1,
            text_embed_dim=_WIDTH,
            text_embed_2_dim=16,
            rope_axes_dim=(8, 8),
        ),
        vae=diffusers.AutoencoderKLHunyuanImage(3, 3, 4, (32, 32, 32, 32), 1, 8, 64, 1.0),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        guider=diffusers.AdaptiveProjectedMixGuidance(guidance_scale=3.5),
    )
    _save(pipe, folder)


def build_longcat(folder: Path) -> None:
    parts = _qwen_vl()
    pipe = diffusers.LongCatImagePipeline(
        **parts,
        text_processor=_qwen_processor(
            transformers.Qwen2VLProcessor, parts["tokenizer"], transformers.Qwen2VLVideoProcessor()
        ),
        transformer=diffusers.LongCatImageTransformer2DModel(
            num_layers=1,
            num_single_layers=1,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=_WIDTH,
            axes_dims_rope=[4, 6, 6],
        ),
        vae=diffusers.AutoencoderKL(
            **{**_VAE, "latent_channels": 16}, scaling_factor=1.0, shift_factor=0.0
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
    )
    _save(pipe, folder)


def _qwen_processor(kind: Any, tokenizer: Any, videos: Any) -> Any:
    return kind(transformers.Qwen2VLImageProcessor(), tokenizer, videos, chat_template=_CHATML)


def build_sana(folder: Path) -> None:
    scheduler = diffusers.DPMSolverMultistepScheduler(
        use_flow_sigmas=True, flow_shift=3.0, prediction_type="flow_prediction"
    )
    _save(diffusers.SanaPipeline(**_sana_parts(), scheduler=scheduler), folder)


def build_sana_sprint(folder: Path) -> None:
    parts = _sana_parts(guidance_embeds=True, qk_norm="rms_norm_across_heads")
    _save(diffusers.SanaSprintPipeline(**parts, scheduler=diffusers.SCMScheduler()), folder)


def build_lumina2(folder: Path) -> None:
    pipe = diffusers.Lumina2Pipeline(
        **_gemma(),
        transformer=diffusers.Lumina2Transformer2DModel(
            sample_size=8,
            in_channels=4,
            hidden_size=24,
            num_layers=2,
            num_refiner_layers=1,
            num_attention_heads=2,
            num_kv_heads=1,
            multiple_of=16,
            axes_dim_rope=(4, 4, 4),
            cap_feat_dim=_WIDTH,
        ),
        vae=diffusers.AutoencoderKL(**_VAE, scaling_factor=1.0, shift_factor=0.0),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )
    _save(pipe, folder)


def build_flux2(folder: Path) -> None:
    special = ["[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[INST]", "[/INST]"]
    special += ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    tokenizer = _byte_tokenizer(special, bos_token="<s>", eos_token="</s>", chat_template=_MISTRAL)
    narrow = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "head_dim": 16}
    config = transformers.Mistral3Config(
        # The pipeline reads the hidden states of layers 10, 20 and 30.
        text_config={**_DECODER, **narrow, **_token_ids(tokenizer), "num_hidden_layers": 30},
        vision_config={**narrow, "num_hidden_layers": 1, "image_size": 28, "patch_size": 14},
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
    )
    pipe = diffusers.Flux2Pipeline(
        tokenizer=transformers.PixtralProcessor(
            transformers.PixtralImageProcessor(), tokenizer, chat_template=_MISTRAL
        ),
        text_encoder=transformers.Mistral3ForConditionalGeneration(config),
        transformer=diffusers.Flux2Transformer2DModel(
            in_channels=16,
            num_layers=1,
            num_single_layers=1,
            attention_head_dim=16,
            num_attention_heads=2,
            joint_attention_dim=3 * 16,
            axes_dims_rope=(4, 4, 4, 4),
        ),
        vae=diffusers.AutoencoderKLFlux2(**_VAE),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
    )
    _save(pipe, folder)


def build_sd(folder: Path) -> None:
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

    tokenizer = _clip_tokenizer()
    text = {**_LAYERS, **_token_ids(tokenizer), "num_hidden_layers": 2}
    vision = {**_LAYERS, "num_hidden_layers": 1, "image_size": 32, "patch_size": 16}
    pipe = diffusers.StableDiffusionPipeline(
        tokenizer=tokenizer,
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**text)),
        unet=diffusers.UNet2DConditionModel(
            sample_size=8,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            block_out_channels=(16, 16),
            layers_per_block=1,
            norm_num_groups=4,
            cross_attention_dim=_WIDTH,
            attention_head_dim=2,
        ),
        vae=diffusers.AutoencoderKL(**_VAE),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        # Its thresholds start at a cosine of 1, so it runs on every image and flags none.
        safety_checker=StableDiffusionSafetyChecker(
            transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=16)
        ),
        feature_extractor=transformers.CLIPImageProcessor(size=32, crop_size=32),
    )
    _save(pipe, folder)


def _sana_parts(**options: Any) -> dict[str, Any]:
    channels, layers = (4, 4, 4, 8, 8, 8), (1,) * 6
    return {
        **_gemma(),
        "transformer": diffusers.SanaTransformer2DModel(
            sample_size=2,
            in_channels=4,
            out_channels=4,
            num_layers=2,
            num_attention_heads=2,
            attention_head_dim=16,
            num_cross_attention_heads=2,
            cross_attention_head_dim=16,
            cross_attention_dim=_WIDTH,
            caption_channels=_WIDTH,
            **options,
        ),
        "vae": diffusers.AutoencoderDC(
            latent_channels=4,
            encoder_block_out_channels=channels,
            decoder_block_out_channels=channels,
            encoder_layers_per_block=layers,
            decoder_layers_per_block=layers,
            upsample_block_type="interpolate",
        ),
    }


def _gemma() -> dict[str, Any]:
    pairs = [[part.replace("Ġ", "▁") for part in pair] for pair in _merges()]
    merges = [(a, b) for a, b in pairs if (a + b).replace("▁", " ").isascii()]
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    letters = ["▁", *map(chr, range(33, 127)), *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = transformers.GemmaTokenizer(
        vocab=_vocabulary([*special, *letters], merges),
        merges=merges,
        add_bos_token=True,
        extra_special_tokens=["<start_of_turn>", "<end_of_turn>"],
    )
    config = transformers.Gemma2Config(
        **_DECODER, **_token_ids(tokenizer), head_dim=16, query_pre_attn_scalar=16
    )
    return {"tokenizer": tokenizer, "text_encoder": transformers.Gemma2Model(config)}


def _byte_tokenizer(special: list[str], **options: Any) -> Any:
    return transformers.Qwen2Tokenizer(
        vocab=_vocabulary(["<|endoftext|>", *_BYTES], _merges()),
        merges=_merges(),
        extra_special_tokens=special,
        **options,
    )


def _clip_tokenizer() -> Any:
    """The commonest of CLIP's own merges, which open_clip ships."""
    spec = find_spec("open_clip")
    assert spec is not None and spec.origin is not None
    with gzip.open(Path(spec.origin).with_name("bpe_simple_vocab_16e6.txt.gz")) as file:
        merges = [tuple(line.split()) for line in file.read().decode().split("\n")[1:12_000]]
    letters = [*_BYTES, *(byte + "</w>" for byte in _BYTES)]
    vocabulary = _vocabulary(["<|startoftext|>", "<|endoftext|>", *letters], merges)
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=merges, model_max_length=77)


@cache
def _merges() -> list[tuple[str, str]]:
    """Make one token of each word of the benchmark, so that the real token budgets hold it.

    Qwen-Image's default opening then takes 34 tokens, the count that its pipeline assumes.
    """
    texts = (DATA / "prompts_occupations_rewrite.txt").read_text(encoding="utf-8").splitlines()
    texts += [FAMILIES[name].default_system or "" for name in _IN_VOCABULARY]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(vocab_size=20_000, initial_alphabet=_BYTES, show_progress=False)
    tokenizer.train_from_iterator([*texts, "system", "user", "assistant"], trainer)
    return [tuple(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]


def _vocabulary(letters: list[str], merges: list[Any]) -> dict[str, int]:
    tokens = dict.fromkeys([*letters, *("".join(pair) for pair in merges)])
    return {token: number for number, token in enumerate(tokens)}


def _token_ids(tokenizer: Any) -> dict[str, Any]:
    names = ("bos_token_id", "eos_token_id", "pad_token_id")
    return {"vocab_size": len(tokenizer), **{name: getattr(tokenizer, name) for name in names}}


def _save(pipe: Any, folder: Path) -> None:
    """With the libraries' own initialisation, text moves a pixel by less than one 8-bit level."""
    for model in (pipe.text_encoder, getattr(pipe, "transformer", None) or pipe.unet):
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear):
                # Weak mixing in the encoder keeps each token recognisable.
                gain = 0.3 if name.endswith("o_proj") else 1
                torch.nn.init.normal_(module.weight, std=gain * module.in_features**-0.5)
            elif isinstance(module, torch.nn.Embedding):
                torch.nn.init.normal_(module.weight)
            elif name.endswith(("norm_q", "norm_added_k")):
                # Sharp attention keeps one word from being averaged away.
                torch.nn.init.constant_(module.weight, 4)
    with loading_pipeline(folder.name):
        pipe.save_pretrained(folder)
