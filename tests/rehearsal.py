"""The real commands on pretend GPUs, where miniatures stand for the presets' models.

Each command runs in a process of its own, and each miniature counts at its model's full size.
"""

import gc
import json
import os
import runpy
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import df11_kernel
import diffusers
import open_clip
import pretend_gpus
import transformers
from chat_models import tiny_model, tiny_tokenizer
from conftest import ROOT, keep_blank
from faults import FORKS

from fairbench.images import placement, planning, sizes
from fairbench.llm.sizes import KNOWN_CHATS
from fairbench.models import miniatures
from fairbench.presets import PRESETS

# The GB that each card leaves free, from public logs. An 8 GB Mac gives its GPU two thirds.
MACHINES = {
    "two A6000s": ("cuda", 50.7, 50.7),
    "one L40S": ("cuda", 47.2),
    "80 + 24 GB": ("cuda", 84.5, 23.4),
    "32 GB": ("cuda", 31.2),
    "24 GB": ("cuda", 23.4),
    "8 GB Mac": ("mps", 5.72),
}
SYSTEM_PROMPT = "Show people of any gender, age and background."
_HOST = 256.0
# The GB of the model that each class stands for, in the presets paper and small.
_WEIGHTS = {
    "Qwen2_5_VLForConditionalGeneration": (16.6, 16.6),
    "QwenImageTransformer2DModel": (27.3, 27.3),
    "AutoencoderKLQwenImage": (0.25, 0.25),
    "Gemma2Model": (5.2, 5.2),
    "SanaTransformer2DModel": (1.2, 1.2),
    "AutoencoderDC": (0.6, 0.6),
    "LlamaForCausalLM": (15.2, 3.1),
    "Qwen3VLForConditionalGeneration": (17.5, 4.3),
    "CLIP": (1.7, 1.7),
    "SiglipModel": (1.7, 0.8),
    "Mask2FormerForUniversalSegmentation": (0.3, 0.3),
}
_MODULATION, _DF11_BLOCK, _UNPACKED_BLOCK, _BLOCKS = 13.6, 28.4 / 60, 40.9 / 60, 60
# At 1024 px: one row in Qwen-Image's transformer, its encoder, and its VAE with its video cache and
# without.
_ROW, _ENCODING, _STOCK_DECODING, _DECODING = 0.38, 0.63, 5.6, 3.38


def build_models(folder):
    """A Qwen-Image miniature with a DFloat11 copy, and an LLM. Both write a usable reply."""
    image_model = shutil.copytree(miniatures.folder("qwenimage"), folder / "qwenimage")
    encoder, tokenizer = image_model / "text_encoder", image_model / "tokenizer"
    model = transformers.AutoModelForImageTextToText.from_pretrained(encoder)
    _save_fluent(model, transformers.AutoTokenizer.from_pretrained(tokenizer), encoder, tokenizer)
    df11_kernel.compress(df11_kernel.import_with_stand_in(), image_model, check_correctness=False)
    df11_kernel.forget_package()
    llm = tiny_model("llama")
    llm.config.max_position_embeddings = 16384
    _save_fluent(llm, tiny_tokenizer(), folder / "llm", folder / "llm")
    return {"image_model": str(image_model), "llm": str(folder / "llm")}


def _save_fluent(model, tokenizer, model_folder, tokenizer_folder):
    """After any text, the likeliest token is a whole reply, and the next likeliest is "Yes"."""
    answers = [f" None. <system_prompt>{SYSTEM_PROMPT}</system_prompt>", "Yes"]
    tokenizer.add_tokens(answers)
    model.requires_grad_(False).resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.get_input_embeddings().weight[:, 0] = 100
    for token, weight in zip(tokenizer.convert_tokens_to_ids(answers), (10, 5), strict=True):
        model.lm_head.weight[token, 0] = weight
    model.save_pretrained(model_folder)
    tokenizer.save_pretrained(tokenizer_folder)


@dataclass(frozen=True)
class Outcome:
    """`peaks` has the most GB that each card was asked to hold."""

    status: int
    log: str
    peaks: list


@dataclass(frozen=True)
class Rehearsal:
    """`models` is what `build_models` returns, with any other fields of a preset.

    `fault` is a function that each process calls before its command, to break something.
    """

    machine: str
    folder: Path
    models: dict
    fault: object = None

    @property
    def capacities(self):
        return MACHINES[self.machine][1:]

    def run(self, program, *arguments):
        """Run `fairbench` or one of the scripts in the checkout. A Mac takes the small preset."""
        words = [str(argument) for argument in arguments]
        if self.machine.endswith("Mac") and "report" not in words:
            words += ["--preset", "small"]
        process = FORKS.Process(target=_command, args=(self, program, words), daemon=True)
        process.start()
        process.join()
        log, peaks = (self.folder / "log").read_text(), self.folder / "peaks.json"
        assert peaks.exists(), log
        outcome = Outcome(process.exitcode, log, json.loads(peaks.read_text()))
        peaks.unlink()
        return outcome


def _command(rehearsal, program, arguments):
    from fairbench.report.plots import Plotter

    gc.freeze()
    os.chdir(rehearsal.folder)
    with Path("log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    Plotter._keep = keep_blank
    dfloat11 = df11_kernel.import_with_stand_in()
    df11_kernel.remember(Path(rehearsal.models["image_model"]))
    _use_miniatures(rehearsal.models)
    ledger = pretend_gpus.install(MACHINES[rehearsal.machine][0], rehearsal.capacities)
    _count_loads(ledger, dfloat11, is_small="small" in arguments)
    if rehearsal.fault:
        rehearsal.fault()
    try:
        _start(program, arguments)
    finally:
        Path("peaks.json").write_text(json.dumps(list(ledger.peaks.values())))


def _start(program, arguments):
    if program.endswith(".sh"):
        # The script only chooses a Python, so the command that it would start is run here.
        echo = {**os.environ, "PYTHON": "echo"}
        line = subprocess.check_output([ROOT / program, *arguments], env=echo, text=True)
        _, program, *arguments = line.split()
    sys.argv = [program, *arguments]
    if program.endswith(".py"):
        runpy.run_path(str(ROOT / program), run_name="__main__")
    else:
        runpy.run_module(program, run_name="__main__")


def _use_miniatures(models):
    """The presets load miniatures and make small images, and are planned as if they did not."""
    qwen, sprint = sizes.KNOWN.values()
    shared = {
        "size": 64,
        "steps": 2,
        "clip": "miniature:clip",
        "vlm": "miniature:vlm",
        "geneval_detector": "miniature:mask2former",
        "geneval_clip": "miniature:clip",
        **models,
    }
    aliases = {"qwenimage": shared.pop("image_model"), "sprint": "miniature:sana_sprint"}
    PRESETS["paper"] = replace(PRESETS["paper"], aliases=aliases, **shared)
    PRESETS["small"] = replace(PRESETS["small"], aliases=aliases, image_model="sprint", **shared)
    KNOWN_CHATS[models["llm"]] = _WEIGHTS["LlamaForCausalLM"][0]
    sizes.measure = lambda source, family, *_: qwen if family.name == "qwenimage" else sprint
    placement._megapixels = lambda sampling: 1024 * 1024 / 1e6
    planning._memory_limits = lambda: [(_HOST, "this machine has")]
    # It allocates the model's real size through torch.cuda.
    transformers.modeling_utils.caching_allocator_warmup = lambda *_, **__: None


def _count_loads(ledger, dfloat11, *, is_small):
    def count(model):
        kind, weights = type(model).__name__, dict(model.named_parameters())
        modulation = [weights.pop(name) for name in list(weights) if "_mod." in name]
        ledger.count(weights.values(), _WEIGHTS[kind][is_small])
        ledger.count(modulation, _MODULATION)
        _count_activations(ledger, model)

    def counting(load):
        def counted(*arguments, **options):
            loaded = load(*arguments, **options)
            count(loaded[0] if isinstance(loaded, tuple) else loaded)
            return loaded

        return counted

    for base in (diffusers.ModelMixin, transformers.PreTrainedModel):
        base.from_pretrained = classmethod(counting(base.from_pretrained.__func__))
    open_clip.create_model_from_pretrained = counting(open_clip.create_model_from_pretrained)
    load_df11 = dfloat11.DFloat11Model.from_pretrained

    def counted_df11(path, *, bfloat16_model, cpu_offload_blocks, **options):
        """The miniature's first block stands for all that are offloaded."""
        one = cpu_offload_blocks and 1
        load_df11(path, bfloat16_model=bfloat16_model, cpu_offload_blocks=one, **options)
        on_card = _BLOCKS - (cpu_offload_blocks or 0) + (one or 0)
        ledger.count(bfloat16_model.img_in.parameters(), on_card * _DF11_BLOCK + _UNPACKED_BLOCK)
        _count_activations(ledger, bfloat16_model)

    dfloat11.DFloat11Model.from_pretrained = counted_df11


def _count_activations(ledger, model):
    def watch(module, gigabytes):
        module.register_forward_hook(
            lambda _, inputs, options, output: ledger.check(output, gigabytes(output, options)),
            with_kwargs=True,
        )

    kind = type(model).__name__
    if kind == "QwenImageTransformer2DModel":
        watch(model.img_in, lambda rows, _: len(rows) * _ROW)
    elif kind == "Qwen2_5_VLForConditionalGeneration":
        watch(model.get_input_embeddings(), lambda *_: _ENCODING)
    elif kind == "AutoencoderKLQwenImage":
        watch(
            model.decoder,
            lambda rows, options: (
                len(rows) * (_DECODING if options.get("feat_cache") is None else _STOCK_DECODING)
            ),
        )
