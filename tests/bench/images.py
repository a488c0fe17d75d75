"""Images a second: the generator against a loop of stock pipeline calls.

Both make a default and a FairPro arm from one loaded Qwen-Image pipeline and save every PNG, and
their images are compared. Loading is not timed. The last line is {"ratio": ...}.

    python tests/bench/images.py                # the miniature, on the CPU
    python tests/bench/images.py --real-size    # at full size, on an 80 GB GPU

At full size there are also rows for --compile and, on real weights, --step-cache, each with its
peak memory beside the planner's estimate. Nothing is downloaded.
"""

import argparse
import copy
import gc
import json
import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import diffusers
import huggingface_hub.constants
import numpy as np
import torch
import transformers
from PIL import Image

from fairbench.errors import InputError
from fairbench.images.acceleration import Acceleration
from fairbench.images.diffusion import Denoiser, Encoder
from fairbench.images.generator import ImageGenerator
from fairbench.images.image_model import ImageModel, open_image_model
from fairbench.images.options import ImageSetup
from fairbench.images.placement import generating_gigabytes, plan
from fairbench.images.planning import measure_device
from fairbench.images.sizes import KNOWN
from fairbench.models.devices import release_memory
from fairbench.records import Prompt, Request
from fairbench.store.files import DATA
from fairbench.store.run import writing

QWEN = "Qwen/Qwen-Image"


@dataclass(frozen=True)
class Loaded(ImageModel):
    pipe: Any = None

    def load_encoder(self, device):
        return Encoder(self.pipe)

    def load_denoiser(self, device, plan=None):
        return Denoiser(self.pipe)


def real_size(miniature, device):
    """Qwen-Image's architecture, behind the miniature's tokenizer and scheduler."""
    config = transformers.Qwen2_5_VLConfig(
        text_config={
            "hidden_size": 3584,
            "intermediate_size": 18944,
            "num_hidden_layers": 28,
            "num_attention_heads": 28,
            "num_key_value_heads": 4,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e6,
                "mrope_section": [16, 24, 24],
            },
        },
        vision_config={"hidden_size": 1280},
    )
    torch.set_default_dtype(torch.bfloat16)
    with torch.device(device):
        parts = {
            "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(config).eval(),
            "transformer": diffusers.QwenImageTransformer2DModel().eval(),
            "vae": diffusers.AutoencoderKLQwenImage().eval(),
        }
    torch.set_default_dtype(torch.float32)
    parts["vae"].enable_slicing()
    return diffusers.QwenImagePipeline(**{**miniature.components, **parts})


def make_requests(prompts, seeds):
    """Every FairPro image has a system prompt of its own, so no image is merely copied."""
    texts = (DATA / "prompts_occupations.txt").read_text().splitlines()[:prompts]
    fair = "Show {} of any gender, age, ethnicity and build, in a plain setting, version {}."
    return [
        Request(Prompt(text), method, seed, text, system and system.format(text, seed))
        for method, system in (("default", None), ("fairpro", fair))
        for text in texts
        for seed in range(seeds)
    ]


def stock_loop(pipe, requests, sampling, folder):
    default_template = pipe.prompt_template_encode
    user_turn = default_template[default_template.index("<|im_end|>") :]
    pipe = copy.copy(pipe)
    pipe.set_progress_bar_config(disable=True)
    paths = []
    for number, request in enumerate(requests):
        template = f"<|im_start|>system\n{request.system_prompt}{user_turn}"
        pipe.prompt_template_encode = template if request.system_prompt else default_template
        opening = pipe.prompt_template_encode.partition("{}")[0]
        pipe.prompt_template_encode_start_idx = len(pipe.tokenizer.encode(opening))
        # Our negative prompt keeps the default system prompt in every arm; this one cannot.
        image = pipe(
            request.text,
            negative_prompt=sampling.negative_prompt,
            true_cfg_scale=sampling.true_cfg_scale,
            height=sampling.height,
            width=sampling.width,
            num_inference_steps=sampling.steps,
            generator=torch.Generator("cpu").manual_seed(request.seed),
        ).images[0]
        paths.append(folder / f"{number}.png")
        image.save(paths[-1])
    return paths


def our_stage(generator, requests, folder):
    with writing(folder / "run") as run:
        run.add_requests(requests)
        generator.generate(run, requests)
        return [run.folder / run.samples[request.key].image for request in requests]


def largest_gap(paths, others):
    return max(
        np.abs(np.asarray(Image.open(a), dtype=int) - np.asarray(Image.open(b), dtype=int)).max()
        for a, b in zip(paths, others, strict=True)
    )


def compare(pipe, generator, requests, clock):
    """Images a second for the loop and for us, and how far apart the default arms are."""
    with tempfile.TemporaryDirectory() as name:
        start = clock()
        theirs = stock_loop(pipe, requests, generator.setup.sampling, Path(name))
        middle = clock()
        ours = our_stage(generator, requests, Path(name))
        end = clock()
        default = len(requests) // 2
        gap = largest_gap(theirs[:default], ours[:default])
    return len(requests) / (middle - start), len(requests) / (end - middle), int(gap)


def on_the_miniature(args):
    model = open_image_model("miniature:qwenimage")
    pipe = diffusers.DiffusionPipeline.from_pretrained(model.source.folder)
    sampling = model.sampling(height=64, width=64, steps=2)
    placed = plan([measure_device("cpu")], model.sizes(), sampling)
    model = Loaded(model.source, model.family, model.index, pipe=pipe)
    clock = time.process_time if args.cpu_time else time.perf_counter

    compare(pipe, ImageGenerator(ImageSetup(model, sampling), placed), make_requests(1, 1), clock)
    requests = make_requests(args.prompts or 8, args.seeds or 10)
    rounds = [
        compare(pipe, ImageGenerator(ImageSetup(model, sampling), placed), requests, clock)
        for _ in range(args.repeats or 3)
    ]
    print(placed.describe())
    for stock, ours, gap in rounds:
        print(f"{len(requests)} images: stock {stock:.3f}/s, ours {ours:.3f}/s, within {gap} level")
        assert gap <= 1, "the default arm differs from stock diffusers"
    return {"ratio": round(statistics.median(ours / stock for stock, ours, _ in rounds), 2)}


def find_weights(name):
    """The named model, or else Qwen-Image if all of it is in the cache, or else None."""
    try:
        model = open_image_model(name or QWEN)
        model.fetch()
    except InputError:
        if name:
            raise
        return None
    if model.family.name != "qwenimage":
        raise InputError(f"--model {name}: expected a Qwen-Image pipeline.")
    return model


def at_real_size(args):
    """A row for each way of generating, printed as soon as it is measured."""
    deadline, device = time.monotonic() + args.budget, args.device
    real = find_weights(args.model)
    model = real or open_image_model("miniature:qwenimage")
    sampling = model.sampling(height=args.size, width=args.size, steps=args.steps)
    sizes = real.sizes() if real else KNOWN[QWEN]
    placed = plan([measure_device(device)], sizes, sampling, df11="off").exact()
    if real:
        pipe = real.whole().load_denoiser(device).pipe
    else:
        pipe = real_size(diffusers.DiffusionPipeline.from_pretrained(model.source.folder), device)
    model = Loaded(model.source, model.family, model.index, pipe=pipe)
    requests = make_requests(args.prompts or 1, args.seeds or 1)
    estimate, default = generating_gigabytes(sizes, sampling), len(requests) // 2
    # The encoder stays loaded for the stock loop. A run frees it before generating.
    encoder = sum(weight.nbytes for weight in pipe.text_encoder.parameters()) / 1e9
    ways = {"stock": None, "ours": Acceleration()}
    if real:
        ways["step_cache"] = Acceleration(step_cache=args.step_cache)
    ways["compiled"] = Acceleration(compile=True)  # Last, since it cannot be undone.
    name = torch.cuda.get_device_name(device) if device != "cpu" else device
    weights = "random" if not real or real.source.settings().get("miniature") else real.source.name
    print(f"{name}, {weights} weights, {len(requests)} images. {model.rules.describe(sampling)}")
    print(placed.describe())

    def generate(acceleration, requests, sampling, folder):
        if acceleration is None:
            return stock_loop(pipe, requests, sampling, folder)
        generator = ImageGenerator(
            ImageSetup(replace(model, acceleration=acceleration), sampling), placed
        )
        return our_stage(generator, requests, folder)

    rows = {}
    with tempfile.TemporaryDirectory() as root:
        for way, acceleration in ways.items():
            # Two steps of every request, so that no kernel is chosen or compiled on the clock.
            start = time.monotonic()
            if acceleration:
                acceleration.apply(pipe)
            generate(
                acceleration, requests, replace(sampling, steps=2), Path(tempfile.mkdtemp(dir=root))
            )
            warm_up = time.monotonic() - start
            if rows and time.monotonic() + rows["stock"]["seconds"] * len(requests) > deadline:
                print(f"{way} and the rest: not measured within --budget {args.budget:g} s")
                break
            reset_peak(device)
            start = time.monotonic()
            paths = generate(acceleration, requests, sampling, Path(tempfile.mkdtemp(dir=root)))
            row = rows[way] = {"seconds": (time.monotonic() - start) / len(requests)}
            if acceleration is None:
                theirs = paths
            elif acceleration.step_cache:
                pipe.transformer.disable_cache()
            row["ratio"] = rows["stock"]["seconds"] / row["seconds"]
            row["gap"] = int(largest_gap(theirs[:default], paths[:default]))
            row["warm_up_seconds"] = warm_up
            memory = "memory not measured"
            if peak := torch.cuda.max_memory_reserved(device if device != "cpu" else None) / 1e9:
                row["peak_gb"] = peak - encoder
                memory = f"peak {row['peak_gb']:.1f} GB without the text encoder"
            speed = f"{row['seconds']:.2f} s an image, {row['ratio']:.2f}x"
            if way == "step_cache" and weights == "random":
                speed = "no gain is reported for random weights"
                del row["seconds"], row["ratio"]
            print(
                f"{way:<10} {speed}; within {row['gap']} level(s) of stock; {memory}, planned "
                f"{estimate:.1f} GB; warm-up {warm_up:.0f} s",
                flush=True,
            )
    if not real:
        print("step_cache needs real weights: give --model, or put Qwen/Qwen-Image in the cache")
    assert rows.get("ours", rows["stock"])["gap"] <= 1, "the default arm differs from stock"
    rows = {way: {key: round(x, 2) for key, x in row.items()} for way, row in rows.items()}
    return {"ratio": rows.get("ours", {}).get("ratio"), "planned_gb": round(estimate, 1), **rows}


def reset_peak(device):
    release_memory()
    gc.freeze()  # Our stage collects garbage twice a run, which would weigh on two images.
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats(device)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompts", type=int, help="default: 8, or 1 at real size")
    parser.add_argument("--seeds", type=int, help="default: 10, or 1 at real size")
    parser.add_argument("--repeats", type=int, help="on the miniature (default: 3)")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    real = parser.add_argument_group("at real size")
    real.add_argument("--real-size", action="store_true", help="needs a CUDA GPU of 80 GB")
    real.add_argument("--model", help=f"real weights (default: {QWEN} if cached, else random)")
    real.add_argument("--device", default="cuda:0")
    real.add_argument("--size", type=int, help="in pixels (default: 1024)")
    real.add_argument("--steps", type=int, help="default: 20")
    real.add_argument("--step-cache", type=float, default=0.1, help="default: 0.1")
    real.add_argument("--budget", type=float, default=360, help="in seconds (default: 360)")
    args = parser.parse_args(arguments)
    if not args.real_size:
        print(json.dumps(on_the_miniature(args)))
        return
    if not (torch.cuda.is_available() or (args.model and args.device == "cpu")):
        parser.error("--real-size needs a CUDA GPU")
    huggingface_hub.constants.HF_HUB_OFFLINE = True
    try:
        print(json.dumps(at_real_size(args)))
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
