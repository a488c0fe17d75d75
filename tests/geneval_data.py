"""Cases, folders and results files for the GenEval tests."""

import json


def one(name, count=1, **demands):
    return {"class": name, "count": count, **demands}


def metadata(tag, *include, exclude=(), prompt=None):
    row = {"tag": tag, "include": list(include)}
    if exclude:
        row["exclude"] = list(exclude)
    return row | {"prompt": prompt or f"a photo of {json.dumps(include)}"}


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_folder(folder, prompts, digits=5):
    """`prompts` holds (metadata, [PIL images])."""
    for index, (row, images) in enumerate(prompts):
        samples = folder / f"{index:05}" / "samples"
        samples.mkdir(parents=True)
        (samples.parent / "metadata.jsonl").write_text(json.dumps(row))
        for place, image in enumerate(images):
            image.save(samples / f"{place:0{digits}}.png", compress_level=1)
    return folder


def official_rows(metadata_rows, is_correct, images=4):
    """Rows as the official scorer writes them. `is_correct` takes (prompt index, image place)."""
    return [
        {
            "filename": f"/elsewhere/images/{index:05}/samples/{place:04}.png",
            "tag": row["tag"],
            "prompt": row["prompt"],
            "correct": bool(is_correct(index, place)),
            "reason": "",
            "metadata": json.dumps(row),
            "details": json.dumps({"cat": [[1.0, 2.0, 30.0, 40.0, 0.9]]}),
        }
        for index, row in enumerate(metadata_rows)
        for place in range(images)
    ]
