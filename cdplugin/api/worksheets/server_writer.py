"""A language model behind an address that speaks OpenAI's chat completions."""

import os
import threading
from collections.abc import Generator, Sequence
from multiprocessing.pool import ThreadPool
from urllib.parse import urlsplit

import requests

from cdplugin.api.worksheets.sheet import Line
from cdplugin.api.worksheets.writers import Reply, prompt_of
from cdplugin.core.errors import UserError

KEY_VARIABLE = "OPENAI_API_KEY"
WAITS = (1, 2, 4, 8, 16, 32)  # seconds before each further try; together they outlast a limit by the minute
TIMEOUT = 10, 600  # seconds, to connect and to answer
_LONGEST_WAIT, _MOST_FAILURES_IN_A_ROW = 300, 8
_ABOUT_ONE_ROW = (400, 413, 422)  # such as a text that is too long, or that a filter stops


class _TryAgain(Exception):
    """A failure that may pass. `wait` is the time that the server asked for."""

    def __init__(self, cause: str, wait: float = 0) -> None:
        super().__init__(cause)
        self.wait = wait


class ServerWriter:
    """Sends texts and the key to this address alone: a redirect is not followed."""

    def __init__(self, base_url: str, model: str, max_tokens: int | None, parallel: int) -> None:
        self._url, self._parallel = _endpoint(base_url), parallel
        self._settings = {"model": model} | ({} if max_tokens is None else {"max_tokens": max_tokens})
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} holds a line break or another character that no key has.")
        self._has_answered = False
        self._is_over = threading.Event()

    def replies(self, lines: Sequence[Line]) -> Generator[Reply, None, None]:
        n_failures = 0
        with ThreadPool(self._parallel) as pool:  # unlike an executor's, its threads do not hold up Ctrl-C
            try:
                for reply in pool.imap_unordered(self._reply_to, lines):
                    yield reply
                    n_failures = n_failures + 1 if reply.failure else 0
                    if n_failures == _MOST_FAILURES_IN_A_ROW:
                        raise UserError(f"{n_failures} rows in a row failed at {self._url}: {reply.failure}.")
            finally:
                self._is_over.set()

    def _reply_to(self, line: Line) -> Reply:
        for wait in (*WAITS, None):
            try:
                return self._asked(line)
            except _TryAgain as error:
                cause = str(error)
                if wait is None or self._is_over.wait(max(wait, error.wait)):
                    break
        return Reply(line, failure=cause)

    def _asked(self, line: Line) -> Reply:
        body = {**self._settings, "messages": [{"role": "user", "content": prompt_of(line)}]}
        try:
            response = requests.post(self._url, json=body, auth=self._signed, timeout=TIMEOUT, allow_redirects=False)
        except requests.RequestException as error:
            if not self._has_answered and _never_connected(error):
                raise UserError(f"{self._url} cannot be reached ({type(error).__name__}). Check --base_url.") from None
            raise _TryAgain(f"the server gave no answer ({type(error).__name__})") from None
        self._has_answered, status = True, response.status_code
        if status == 200:
            return self._reply_in(response, line)
        cause = f"status {status} ({self._excerpt(response)})"
        if status in _ABOUT_ONE_ROW:
            return Reply(line, failure=cause)
        if status in (408, 429) or status >= 500:
            asked = response.headers.get("Retry-After", "")
            raise _TryAgain(cause, min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else 0)
        if status in (401, 403):
            advice = f"Check the key in {KEY_VARIABLE}." if self._key else f"Put a key in {KEY_VARIABLE}."
        else:
            advice = "Check --model, and --base_url, which usually ends in /v1."
        raise UserError(f"{self._url} answered with {cause}. {advice}")

    def _reply_in(self, response: requests.Response, line: Line) -> Reply:
        try:
            choice = response.json()["choices"][0]
            text = (choice["message"].get("content") or "").strip()
        except (ValueError, LookupError, TypeError, AttributeError):
            raise _TryAgain(f"the answer is no chat completion ({self._excerpt(response)})") from None
        return Reply(line, text, is_cut_off=choice.get("finish_reason") in ("length", "content_filter"))

    def _signed(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"
        return request

    def _excerpt(self, response: requests.Response) -> str:
        """A server may quote the key that it refuses, whole or by its ends."""
        if response.status_code in (401, 403):
            return "not authorised"
        text = response.text.replace(self._key, "<key>") if self._key else response.text
        return " ".join(text.split())[:200] or "no content"


def _endpoint(base_url: str) -> str:
    """A refusal does not repeat the address, which may hold a secret."""
    try:
        parts = urlsplit(base_url.strip())
        is_address = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_address = False
    if not is_address:
        raise UserError("--base_url must be an address such as http://localhost:8080/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise UserError(f"--base_url takes no password and no query. Put the key in {KEY_VARIABLE}.")
    return parts.geturl().rstrip("/").removesuffix("/chat/completions") + "/chat/completions"


def _never_connected(error: requests.RequestException) -> bool:
    """A connection that was made and then dropped has no `reason`."""
    return bool(error.args) and hasattr(error.args[0], "reason")
