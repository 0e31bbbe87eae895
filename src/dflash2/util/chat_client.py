"""Stream chat completions from an OpenAI-compatible server."""

import http.client
import json
import os
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dflash2.errors import DFlash2Error, first_line

KEY_VARIABLE = "DFLASH2_URL_KEY"
_TIMEOUT = 600  # seconds without a byte
_LISTING_TIMEOUT = 10


class ChatClient:
    def __init__(self, url: str, headers: Mapping[str, str] = {}, key_variable: str = KEY_VARIABLE) -> None:
        if not url.startswith(("http://", "https://")):
            raise DFlash2Error(f"{url} is not a URL. Write it as http://127.0.0.1:8080/v1.")
        base = url.rstrip("/").removesuffix("/chat/completions")
        self.host = base.partition("//")[2].partition("/")[0]
        self._base = base if base.count("/") > 2 else f"{base}/v1"
        self.url = f"{self._base}/chat/completions"
        self._key_variable = key_variable
        self._headers = {"Content-Type": "application/json", **headers}

    def first_model(self) -> dict[str, Any]:
        with self._open(f"{self._base}/models", None) as response:
            return dict(json.load(response)["data"][0])

    def events(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with self._open(self.url, json.dumps(body).encode()) as response:
            for line in response:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    event = json.loads(data)
                    if event.get("error"):
                        raise ValueError(event["error"])
                    yield event

    @contextmanager
    def explaining_errors(self, advice: str) -> Iterator[None]:
        """Around a request and the reading of its answer, which may have any shape. `advice` follows a refusal."""
        try:
            yield
        except urllib.error.HTTPError as error:
            body = " ".join(error.read(300).decode(errors="replace").split())
            raise DFlash2Error(f"{self.url} answered {error.code}: {body}. {advice}") from None
        except (
            OSError,
            ValueError,
            TypeError,
            LookupError,
            AttributeError,
            OverflowError,
            http.client.HTTPException,
        ) as error:
            raise DFlash2Error(
                f"{self.url} gave no reply ({first_line(error)}). Check that the server is up."
            ) from None

    def _open(self, url: str, data: bytes | None) -> Any:
        request = urllib.request.Request(url, data, self._headers)
        if key := os.environ.get(self._key_variable):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        return urllib.request.urlopen(request, timeout=_TIMEOUT if data else _LISTING_TIMEOUT)
