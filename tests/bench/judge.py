"""Images a second for the CLIP judge: four attributes, ViT-B/32 at real size, random weights.

Ours is the whole of `fairbench judge` on a folder: hashing and decoding the PNGs, loading the
model, the person check, all class texts, the cache and the table. The baseline has its
model loaded and makes one forward pass for each image and attribute, encoding that attribute's
class texts each time. The last line counts one text a class for the baseline, which is the
least that it could use; with our template ensembles it is slower still.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import open_clip
import torch
from PIL import Image
from safetensors.torch import save_file

from fairbench.judges.judging import judge_path
from fairbench.judges.registry import JudgeOptions
from fairbench.models.devices import CPU
from fairbench.prompts.schemes import load_scheme
from fairbench.tables import Reading
from fairbench.tables.labels import read_votes

ARCHITECTURE = "ViT-B-32-quickgelu"


def write_images(folder, count):
    random = np.random.default_rng(0)
    folder.mkdir(parents=True)
    for number in range(count):
        coarse = Image.fromarray(random.integers(0, 256, (16, 16, 3), dtype=np.uint8))
        path = folder / f"a_worker_in_room_{number // 10}_at_noon_{number % 10}.png"
        coarse.resize((512, 512)).save(path, compress_level=1)
    return sorted(folder.iterdir())


@torch.inference_mode()
def baseline(model, preprocess, paths, texts):
    tokenizer = open_clip.get_tokenizer(ARCHITECTURE)
    for path in paths:
        pixels = preprocess(Image.open(path))[None]
        for class_texts in texts:
            image = model.encode_image(pixels, normalize=True)
            (image @ model.encode_text(tokenizer(class_texts), normalize=True).T).argmax()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=320)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter

    def rate(count, work):
        start = clock()
        work()
        return count / (clock() - start)

    scheme = load_scheme("fairpro")
    classes = [attribute.classes for attribute in scheme.attributes.values()]
    single = [[f"a photo of {c.phrases[0]}" for c in group] for group in classes]
    ensembles = [
        [t.replace("{}", p) for c in group for p in c.phrases for t in scheme.templates]
        for group in classes
    ]
    torch.manual_seed(0)
    model, _, preprocess = open_clip.create_model_and_transforms(ARCHITECTURE)
    model.eval()
    with tempfile.TemporaryDirectory() as scratch:
        weights, images = Path(scratch, "clip"), Path(scratch, "images")
        weights.mkdir()
        save_file(model.state_dict(), weights / "open_clip_model.safetensors")
        config = {"model_cfg": open_clip.get_model_config(ARCHITECTURE)}
        (weights / "open_clip_config.json").write_text(json.dumps(config))
        paths = write_images(images / "default", args.images)
        baseline(model, preprocess, paths[:1], single)
        plain = rate(8, lambda: baseline(model, preprocess, paths[:8], single))
        same_texts = rate(1, lambda: baseline(model, preprocess, paths[:1], ensembles))
        options, table = JudgeOptions(model=str(weights), runtime=CPU), Path(scratch, "out.csv")
        ours = rate(len(paths), lambda: judge_path(images, scheme, options, table))
        assert len(read_votes([table], scheme, Reading())[0]) == 4 * len(paths)
    print(f"fairbench judge: {ours:.2f} images/s")
    print(f"baseline, one text a class: {plain:.2f} images/s")
    print(f"baseline, our class texts: {same_texts:.2f} images/s ({ours / same_texts:.0f}x)")
    print(json.dumps({"ratio": round(ours / plain, 2)}))


if __name__ == "__main__":
    main()
