"""Latency and throughput of the user's OpenAI-compatible server."""

import json
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from itertools import count
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from wq import progress
from wq.calibration.documents import read_corpus
from wq.errors import Failed, Refused
from wq.evaluate.timing import spread

NEW_TOKENS = 32
PROMPT_CHARACTERS = 160


class Endpoint:
    def __init__(self, url: str, model: str | None, timeout: float) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.query:
            raise Refused("--endpoint is a plain URL such as http://localhost:8000/v1; a key goes in WQ_ENDPOINT_KEY")
        self.url = url.rstrip("/") if parts.path.strip("/") else f"{url.rstrip('/')}/v1"
        self.timeout = timeout
        self._text = str(read_corpus("builtin", True, 0).documents[0])
        self._starts = count(0, PROMPT_CHARACTERS)  # a new prompt each time, or the server's cache would answer
        if model is None:
            with self._open("models") as response:
                model = json.load(response)["data"][0]["id"]
        self.model = model

    def measure(self, concurrencies: Sequence[int], repeats: int) -> dict[str, Any]:
        self._complete()  # to warm up
        rows = []
        for width in progress.track(concurrencies, f"Timing {self.url}"):
            waits, rates = [], []
            with ThreadPoolExecutor(width) as pool:
                for _ in range(repeats):
                    start = time.perf_counter()
                    answers = list(pool.map(lambda _: self._complete(), range(width)))
                    rates.append(sum(tokens for _, tokens in answers) / (time.perf_counter() - start))
                    waits += [wait for wait, _ in answers]
            rows.append(
                {"concurrency": width, "first_token_seconds": spread(waits), "tokens_per_second": spread(rates)}
            )
        return {"url": self.url, "model": self.model, "speed": rows}

    def _complete(self) -> tuple[float, int]:
        """The seconds to the first token, and the number of tokens."""
        offset = next(self._starts) % (len(self._text) - PROMPT_CHARACTERS)
        body = {
            "model": self.model,
            "prompt": self._text[offset : offset + PROMPT_CHARACTERS],
            "max_tokens": NEW_TOKENS,
        }
        start, arrivals, reported = time.perf_counter(), [], None
        with self._open("completions", body | {"stream": True, "stream_options": {"include_usage": True}}) as response:
            for line in response:
                if time.perf_counter() - start > self.timeout:
                    raise TimeoutError
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    event = json.loads(line[5:])
                    if "error" in event:
                        raise Failed(f"{self.url} failed while answering: {str(event['error'])[:200]}")
                    arrivals += [time.perf_counter() - start] if event.get("choices") else []
                    reported = (event.get("usage") or {}).get("completion_tokens", reported)
        if not arrivals:
            raise Failed(f"{self.url} streamed no tokens")
        return arrivals[0], len(arrivals) if reported is None else reported

    @contextmanager
    def _open(self, path: str, body: dict[str, Any] | None = None) -> Iterator[HTTPResponse]:
        request = Request(
            f"{self.url}/{path}", json.dumps(body).encode() if body else None, {"Content-Type": "application/json"}
        )
        if key := os.environ.get("WQ_ENDPOINT_KEY"):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urlopen(request, timeout=self.timeout) as response:
                yield response
        except HTTPError as error:
            hint = "; set WQ_ENDPOINT_KEY" if error.code in (401, 403) else ""
            kind = Refused if error.code < 500 and error.code != 429 else Failed
            raise kind(f"{self.url}/{path} answered {error.code} {error.reason}{hint}") from error
        except (OSError, HTTPException) as error:
            reason = getattr(error, "reason", error)
            if isinstance(reason, TimeoutError):
                raise Failed(f"{self.url} stalled: no whole answer within {self.timeout:g} s (--timeout)") from error
            raise Failed(f"cannot reach {self.url}: {reason}") from error
        except (ValueError, LookupError, TypeError) as error:
            raise Refused(f"{self.url}/{path} does not answer as an OpenAI-compatible server does") from error
