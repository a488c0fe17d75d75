"""The client of an OpenAI-compatible server, which sends its key to that address alone."""

import os
import re
from typing import Any
from urllib.parse import urlsplit

import openai

from fairbench.errors import InputError, first_line
from fairbench.llm.chat import KEY_VARIABLE, key_variable

# The client adds others from the environment: an OpenAI account's ids, or its own Authorization.
_PLAIN_HEADERS = re.compile(r"host|accept.*|connection|content-.*|user-agent")


class Connection:
    """`variable` names the environment variable that holds the key."""

    def __init__(self, url: str, timeout: float, retries: int) -> None:
        self.variable = key_variable(url)
        self._key = os.environ.get(self.variable, "").strip()
        if not re.fullmatch(r"[ -~]*", self._key):
            raise InputError(
                f"{self.variable} holds a line break or a character that is not ASCII."
            )
        self.url = re.sub("/(chat/completions|images/generations)$", "", url.rstrip("/"))
        if not urlsplit(self.url).path:
            self.url += "/v1"
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key=self._key or "none",
            timeout=timeout,
            max_retries=retries,
            # The key and the prompts go to the address that the user named, and no further.
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False, event_hooks={"request": [self._drop_openai_headers]}
            ),
        )

    def _drop_openai_headers(self, request: Any) -> None:
        if self.variable == KEY_VARIABLE:
            for name in [name for name in request.headers if not _PLAIN_HEADERS.fullmatch(name)]:
                del request.headers[name]
            request.headers["Authorization"] = f"Bearer {self._client.api_key}"

    def post(self, path: str, body: dict[str, Any]) -> Any:
        return self._client.post(path, cast_to=object, body=body)

    def said(self, error: Exception) -> str:
        """The first line of a server's error, which may quote the key."""
        text, body = str(error), getattr(error, "body", None)
        text = f"{text}: {body}" if isinstance(body, str) and body not in text else text
        return first_line(Exception(text.replace(self._key, "[key]") if self._key else text))
