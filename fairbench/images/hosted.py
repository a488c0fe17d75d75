"""An image model behind an OpenAI-compatible images API."""

import base64
import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

import openai
from PIL import Image

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.images.samples import GeneratedImage
from fairbench.llm.connection import Connection
from fairbench.records import REFUSED
from fairbench.store.images import decode_image, is_blank

_TIMEOUT, _MOST_BYTES = 600, 100_000_000
# How often a request is repeated when the server is busy, and when it fails.
_WHEN_BUSY, _WHEN_FAILING = 10, 2
# Each service has a code and a status of its own, and a proxy may pass on the words alone.
_MODERATED = re.compile(
    r"moderat|content.?(policy|filter)|safety.(system|filter|check)|nsfw|responsible ai", re.I
)
_UNPAID = re.compile(
    r"insufficient.(quota|balance|credits|funds)|billing.(hard.limit|not.active)|budget.has.been|"
    r"exceeded your current quota",
    re.I,
)
_BAD_KEY = re.compile(r"api.?key", re.I)


class Rejected(RuntimeError):
    """The server turned one request down, in words that we do not recognise as moderation."""


class ImageServer:
    """Asks for one image at a time, since some servers give one seed to all of a request's.

    `takes_seed` turns false once the server has rejected one.
    """

    def __init__(self, url: str, model: str, size: str | None, *, takes_seed: bool) -> None:
        # The client's own retries would ask again, and pay again, for an image that is only slow.
        self._connection = Connection(url, _TIMEOUT, retries=0)
        self._body = {"model": model, "n": 1, **({"size": size} if size else {})}
        self.takes_seed, self._has_answered = takes_seed, False

    def image(self, text: str, seed: int) -> GeneratedImage:
        """Raises InputError where every request would fail, and else an error for this one."""
        body = {**self._body, "prompt": text}
        try:
            image = self._ask(body | {"seed": seed % 2**31} if self.takes_seed else body)
        except Rejected:
            # A server that rejects the seed need not say so.
            if self._has_answered or not self.takes_seed:
                raise
            image, self.takes_seed = self._ask(body), False
        self._has_answered = self._has_answered or image.blank != REFUSED
        return image

    def _ask(self, body: dict[str, Any]) -> GeneratedImage:
        text = body["prompt"]
        for attempt in count():
            try:
                return self._read(self._connection.post("/images/generations", body), text)
            except openai.APIStatusError as error:
                status, said = error.status_code, error.response.text.replace(text, "")
                if status not in (401, 429) and _MODERATED.search(said):
                    return _refusal()
                if "seed" in body and status in (400, 422) and re.search(r"\bseed\b", said):
                    self.takes_seed = False
                    return self._ask({**self._body, "prompt": text})
                most = _WHEN_BUSY if status == 429 else _WHEN_FAILING if status >= 500 else 0
                if attempt >= most or _UNPAID.search(said):
                    # Not chained: the cause may quote the key.
                    raise self._explained(error, said) from None
                time.sleep(_pause(error.response.headers, attempt))
            except openai.APIError as error:
                hint = "Check --model-url, and run the same command again."
                raise InputError(f"{self._said(error)}\n{hint}") from None
        raise AssertionError

    def _said(self, error: Exception) -> str:
        return f"The image server at {self._connection.url}: {self._connection.said(error)}"

    def _explained(self, error: openai.APIStatusError, said: str) -> Exception:
        status, hint = error.status_code, ""
        if status == 402 or _UNPAID.search(said):
            hint = "Add to the account's balance, and run the same command again."
        elif status in (401, 403) or (status == 400 and _BAD_KEY.search(said)):
            hint = f"Put a valid key in {self._connection.variable}."
        elif status < 400 or status in (404, 405):
            hint = f"Check --model-url, and that it serves {self._body['model']}."
        elif status == 429:
            hint = "Run the same command again when it is less busy, or give --batch-size 1."
        if hint:
            return InputError(f"{self._said(error)}\n{hint}")
        return (Rejected if status < 500 else RuntimeError)(self._said(error))

    def _read(self, reply: Any, text: str) -> GeneratedImage:
        if isinstance(reply, dict) and _MODERATED.search(str(reply.get("error")).replace(text, "")):
            return _refusal()
        try:
            entry = reply["data"][0]
            link = entry.get("b64_json") or entry["url"]
            if entry.get("b64_json") or link.startswith("data:"):
                content = base64.b64decode(link.rpartition(",")[2])
            else:
                content = self._fetch(urljoin(f"{self._connection.url}/", link))
            image = decode_image(content, Path("The server's image"))
        except Exception as error:
            # A link may hold a signature, so the error is not quoted.
            raise ValueError(f"the reply is no image ({type(error).__name__})") from None
        revised = str(entry.get("revised_prompt") or "").encode(errors="replace").decode()
        blank = "constant" if is_blank(image) else ""
        return GeneratedImage(image, blank, revised="" if revised == text else revised)

    def _fetch(self, address: str) -> bytes:
        """The image is paid for, and its link is free to try again."""
        for attempt in range(_WHEN_FAILING):
            with suppress(Exception):  # The client's errors share no base class with the system's.
                return _download(address)
            time.sleep(_pause({}, attempt))
        return _download(address)


def _refusal() -> GeneratedImage:
    """A black picture stands in for the image."""
    return GeneratedImage(Image.new("RGB", (64, 64)), REFUSED)


def _download(address: str) -> bytes:
    """Fetch a link with a separate client, so that the key is not sent."""
    content = bytearray()
    with (
        openai.DefaultHttpxClient(timeout=_TIMEOUT) as client,
        client.stream("GET", address) as got,
    ):
        for part in got.raise_for_status().iter_bytes():
            content += part
            if len(content) > _MOST_BYTES:
                raise ValueError("too large")
    return bytes(content)


def _pause(headers: Any, attempt: int) -> float:
    """The seconds that Retry-After asks for, as a number or a date, else a doubling wait."""
    asked, seconds = headers.get("retry-after", ""), min(2.0**attempt, 60.0)
    with suppress(ValueError):
        seconds = parsedate_to_datetime(asked).timestamp() - time.time()
    if re.fullmatch(r"\d{1,6}(\.\d*)?", asked):
        seconds = float(asked)
    if seconds > 10:
        note(f"The image server is busy. Waiting {seconds:,.0f} s.")
    return max(seconds, 0)
