"""An image model behind an OpenAI-compatible images API."""

import base64
import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urljoin

import openai
from PIL import Image

from fairbench.console import note
from fairbench.errors import InputError
from fairbench.llm.connection import Connection
from fairbench.records import REFUSED
from fairbench.store.images import decode_image, is_blank

_TIMEOUT, _MOST_BYTES = 600, 100_000_000
# How often a request is repeated when the server is busy, and when it fails.
_WHEN_BUSY, _WHEN_FAILING = 10, 2
# LiteLLM's proxy passes on OpenAI's words, and not its code.
_MODERATED = re.compile(r"moderation_blocked|content.?policy.?violation|safety system", re.I)
_UNPAID = re.compile(r"insufficient.(quota|balance|credits|funds)|billing|budget.has.been", re.I)


class HostedImage(NamedTuple):
    """`revised` is the prompt as the server rewrote it. A refusal has a black picture."""

    image: Image.Image
    blank: str = ""
    revised: str = ""
    tiled: bool = False


class ImageServer:
    """Asks for one image at a time, since some servers give one seed to all of a request's.

    `takes_seed` turns false once the server has rejected one.
    """

    def __init__(self, url: str, model: str, size: str | None, *, takes_seed: bool) -> None:
        # The client's own retries would ask again, and pay again, for an image that is only slow.
        self._connection = Connection(url, _TIMEOUT, retries=0)
        self._body = {"model": model, "n": 1, **({"size": size} if size else {})}
        self.takes_seed = takes_seed

    def image(self, text: str, seed: int) -> HostedImage:
        """Raises InputError where every request would fail, and else an error for this one."""
        for attempt in count():
            body = {
                **self._body,
                "prompt": text,
                **({"seed": seed % 2**31} if self.takes_seed else {}),
            }
            try:
                return self._read(self._connection.post("/images/generations", body), text)
            except openai.APIStatusError as error:
                status, whole = error.status_code, error.response.text
                if status < 500 and _MODERATED.search(whole):
                    return HostedImage(Image.new("RGB", (64, 64)), REFUSED)
                if (
                    "seed" in body
                    and status in (400, 422)
                    and re.search(r"\bseed\b", whole.replace(text, ""))
                ):
                    self.takes_seed = False
                    continue
                most = _WHEN_BUSY if status == 429 else _WHEN_FAILING * (status >= 500)
                if attempt >= most or _UNPAID.search(whole):
                    # Not chained: the cause may quote the key.
                    raise self._explained(error) from None
                time.sleep(_pause(error.response.headers, attempt))
            except openai.APIError as error:
                hint = "Check --model-url, and run the same command again."
                raise InputError(f"{self._said(error)}\n{hint}") from None
        raise AssertionError

    def _said(self, error: Exception) -> str:
        return f"The image server at {self._connection.url}: {self._connection.said(error)}"

    def _explained(self, error: openai.APIStatusError) -> Exception:
        status, hint = error.status_code, ""
        if status == 402 or _UNPAID.search(error.response.text):
            hint = "Add to the account's balance, and run the same command again."
        elif status in (401, 403):
            hint = f"Put a valid key in {self._connection.variable}."
        elif status < 400 or status in (404, 405):
            hint = f"Check --model-url, and that it serves {self._body['model']}."
        elif status == 429:
            hint = "Run the same command again when it is less busy, or give --batch-size 1."
        return (
            InputError(f"{self._said(error)}\n{hint}") if hint else RuntimeError(self._said(error))
        )

    def _read(self, reply: Any, text: str) -> HostedImage:
        try:
            entry = reply["data"][0]
            encoded = entry.get("b64_json")
            content = base64.b64decode(encoded) if encoded else self._fetch(entry["url"])
            image = decode_image(content, Path("The server's image"))
        except Exception as error:
            # A link may hold a signature, so the error is not quoted.
            raise ValueError(f"the reply is no image ({type(error).__name__})") from None
        revised = str(entry.get("revised_prompt") or "").encode(errors="replace").decode()
        blank = "constant" if is_blank(image) else ""
        return HostedImage(image, blank, "" if revised == text else revised)

    def _fetch(self, link: str) -> bytes:
        """With a client of its own, which has no key."""
        if link.startswith("data:"):
            return base64.b64decode(link.partition(",")[2])
        content, address = bytearray(), urljoin(f"{self._connection.url}/", link)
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
