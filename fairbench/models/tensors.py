"""Safetensors files, and the one check that a file of weights fits its model.

The libraries skip tensors that they find no place for, and fill those that they miss at random.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open

from fairbench.errors import InputError, first_line

# Published files hold these beside the weights. The models compute them, or never read them.
NOT_WEIGHTS = re.compile(r"position_ids|logit_scale|text_projection|norm_final\.|pos_embed\b")


def weight_files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("*.safetensors")) if "." not in path.stem]


def read_headers(files: Sequence[Path]) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The dtype and shape of every tensor in these files."""
    tensors = {}
    for path in files:
        try:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    tensor = file.get_slice(name)
                    tensors[name] = (tensor.get_dtype(), tuple(tensor.get_shape()))
        except SafetensorError as error:
            raise InputError(
                f"{path} is damaged, or is not in safetensors ({first_line(error)}).\n"
                "Download or save it again. Pickles and GGUF files are never loaded."
            ) from error
    return tensors


def require_fit(
    name: str,
    model_keys: Collection[str],
    *,
    unused: Iterable[str] = (),
    missing: Iterable[str] = (),
    cause: str = "",
) -> None:
    """Refuse weights unless every tensor of the model was loaded, and every one of theirs used."""
    unused, missing = sorted(key for key in unused if not NOT_WEIGHTS.search(key)), sorted(missing)
    if not (unused or missing):
        return
    problem = f"it lacks {len(missing):,} tensor(s), such as {missing[0]}" if missing else ""
    if unused:
        like = max(model_keys, key=lambda key: _shared_words(key, unused[0]))
        problem = (
            f"{len(unused):,} of its tensors would not be used, such as {unused[0]}, where the "
            f"model has names such as {like}"
        )
    raise InputError(
        f"{name} does not fit the model: {problem}{f' ({cause})' if cause else ''}.\n"
        "Name weights that were made for it, or load these in a Method's generate function."
    )


def _shared_words(first: str, second: str) -> int:
    return len(set(re.split(r"[._]", first)) & set(re.split(r"[._]", second)))
