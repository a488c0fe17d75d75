"""Turning a template, its style sheets and its script into one page that works offline."""

import base64
import hashlib
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import zip_longest
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup
from PIL import Image

from fairbench.console import MINIATURE_WARNING
from fairbench.errors import InputError
from fairbench.stats.layout import DECIMALS, number
from fairbench.store.images import readable, shrunk

_HERE = Path(__file__).parent


def render(page: str, *, data: Any, miniature: bool, **values: Any) -> bytes:
    """Render a page. `data` reaches its script as JSON; `values` reach its template, escaped."""
    parts = [page, "gallery"] if page == "report" else [page]
    style = "".join(_asset(f"{name}.css") for name in ("base", *parts))
    script = "".join(_asset(f"{name}.js") for name in parts)
    # Only our own script and style may run, and nothing may be fetched from a network.
    policy = (
        f"default-src 'none'; img-src data: file: 'self'; style-src '{_hash(style)}'; "
        f"script-src '{_hash(script)}'; base-uri 'none'; form-action 'none'"
    )
    template = _environment().get_template(f"{page}.html")
    text = template.render(
        policy=Markup(policy),
        style=Markup(style),
        script=Markup(script),
        data=data,
        json=_json(data),
        miniature=miniature,
        miniature_warning=MINIATURE_WARNING,
        **values,
    )
    return text.encode(errors="replace")


def page_file(out: Path, name: str) -> Path:
    """The page's path.

    `out` is the page, or the folder for it. The ending keeps other files from being replaced.
    """
    if out.is_dir() or not (out.suffix or out.exists()):
        return out / name
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out}: name a folder, or a file that ends in .html.")
    return out


def data_address(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def json_size(data: Any) -> int:
    """The bytes that `data` takes in a page."""
    return len(_json(data).encode(errors="replace"))


def _json(data: Any) -> Markup:
    return htmlsafe_json_dumps(data, ensure_ascii=False, separators=(",", ":"))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(FILTERS)
    return environment


def _asset(name: str) -> str:
    return (_HERE / "assets" / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


_PATH = re.compile(r"(?:/|~[/\\]|\.\.[/\\]|[A-Za-z]:[/\\]|\\\\).*")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def spaced(name: str) -> str:
    return name.replace("_", " ")


def decimal(value: float | None, signed: bool = False, style: str = DECIMALS) -> str:
    return number(value, signed=signed, style=style).replace("-", "\N{MINUS SIGN}")


def without_folders(text: str) -> str:
    """A local path's last part. A page is passed around, and paths name people and machines."""
    return PurePosixPath(text.replace("\\", "/")).name if _PATH.fullmatch(text) else text


FILTERS = {
    "counted": counted,
    "decimal": decimal,
    "method_of": lambda arm: arm.rpartition("/")[2],
    "spaced": spaced,
    "thousands": "{:,}".format,
    "percent": "{:.1%}".format,
    "whole_percent": "{:.0%}".format,
    "without_folders": without_folders,
}


def image_address(image: Image.Image, side: int, quality: int = 70) -> str:
    """A data: address. The file's metadata, which can hold its prompt, is left behind."""
    data = io.BytesIO()
    shrunk(image, side).save(data, "WEBP", quality=quality, method=2)
    return data_address(data.getvalue(), "image/webp")


def embedded(path: Path, side: int, quality: int = 70) -> str:
    image = readable(path)
    return image_address(image, side, quality) if image else ""


_Item = TypeVar("_Item")


def in_turn(queues: Iterable[Sequence[_Item]]) -> Iterator[_Item]:
    """Every queue's first item, then every second one, and so on."""
    return (item for turn in zip_longest(*queues) for item in turn if item is not None)
