"""The language models that answer a sheet's rows: one on this machine, or one behind OpenAI's chat completions."""

import json
import os
from collections.abc import Generator, Iterator, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple
from unittest.mock import patch
from urllib.parse import parse_qsl, urlsplit

from safetensors import SafetensorError

from cdplugin.core.devices import best_device
from cdplugin.core.errors import UserError, first_line, import_extra
from cdplugin.models.hub import model_folder
from cdplugin.models.huggingface import quietly
from cdplugin.worksheets.sheet import Line

_ROWS_A_BATCH = 8
KEY_VARIABLE = "OPENAI_API_KEY"
N_RETRIES = 12  # the client's waits between them add up to about a minute, and so outlast a limit by the minute
TIMEOUT = 600  # seconds, for an answer
_TRIES_TO_REACH, _MOST_FAILURES_IN_A_ROW = 3, 8
_ABOUT_ONE_ROW = (400, 408, 409, 413, 422, 429)  # such as a text that is too long, or trouble that did not pass
# Servers have many words for running out of room, and few for an answer that is whole.
_WHOLE = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete")
_REFUSED = ("content_filter", "refusal", "safety")
_LIMIT_NAMES = ("max_tokens", "max_completion_tokens")
_SHORTEST_SECRET = 8  # in a query, where "1" or "true" is none


class Reply(NamedTuple):
    """A model's answer to one row. `failure` says why there is none."""

    line: Line
    text: str = ""
    is_cut_off: bool = False
    is_refused: bool = False
    failure: str = ""


class LocalWriter:
    """Decodes greedily. Without `max_tokens`, an answer may be twice as long as its text, and 32 tokens more."""

    @quietly()
    def __init__(self, name: str, max_tokens: int | None) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

        folder, self._max_tokens, self._device = model_folder(name), max_tokens, best_device()
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            if not config.is_encoder_decoder and not self._tokenizer.chat_template:
                raise ValueError("it has no chat template, so it follows no instructions. Name an instruct model.")
            auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
            dtype = "float32" if self._device.type == "cpu" else "auto"
            self._model = auto.from_pretrained(folder, dtype=dtype, trust_remote_code=False).to(self._device)
        except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
            raise UserError(f"The model {name} cannot write text: {first_line(error)}") from None
        self._continues_prompt = not config.is_encoder_decoder
        self._tokenizer.padding_side = "left" if self._continues_prompt else "right"
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        self._room = getattr(config, "max_position_embeddings", None) or self._tokenizer.model_max_length
        ends = self._model.generation_config.eos_token_id
        self._ends = list({*(ends if isinstance(ends, list) else [ends]), self._tokenizer.eos_token_id} - {None})

    def replies(self, lines: Sequence[Line]) -> Generator[Reply, None, None]:
        for start in range(0, len(lines), _ROWS_A_BATCH):
            with quietly():
                replies = list(self._of_batch(lines[start : start + _ROWS_A_BATCH]))
            yield from replies

    def _of_batch(self, lines: Sequence[Line]) -> Iterator[Reply]:
        prompts, limits = list(map(self._tokens_of, lines)), list(map(self._limit_of, lines))
        longest = max(map(len, prompts))
        if (longest + max(limits) if self._continues_prompt else longest) > self._room:
            if len(lines) == 1:
                yield Reply(lines[0], failure=f"the text and its rewrite exceed the model's {self._room:,} tokens")
            else:
                yield from (reply for line in lines for reply in self._of_batch([line]))
            return
        batch = self._tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(self._device)
        greedily = {"do_sample": False, "num_beams": 1, "max_new_tokens": max(limits)}
        marks = {"eos_token_id": self._ends, "pad_token_id": self._tokenizer.pad_token_id}
        written = self._model.generate(**batch, **greedily, **marks)
        start = longest if self._continues_prompt else 1  # a decoder begins with a token of its own
        for line, limit, tokens in zip(lines, limits, written[:, start:].tolist(), strict=True):
            end = next((i for i, token in enumerate(tokens[:limit]) if token in self._ends), None)
            yield Reply(line, self._tokenizer.decode(tokens[:end], skip_special_tokens=True), is_cut_off=end is None)

    def _tokens_of(self, line: Line) -> list[int]:
        if not self._tokenizer.chat_template:
            return self._tokenizer.encode(line.prompt)
        chat = [{"role": "user", "content": line.prompt}]
        text = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return self._tokenizer.encode(str(text), add_special_tokens=False)

    def _limit_of(self, line: Line) -> int:
        return self._max_tokens or 2 * len(self._tokenizer.tokenize(line.text)) + 32


class _GiveUp(Exception):
    """Ends the client's retries."""


class ServerWriter:
    """Sends texts and the key to this address alone: a redirect is not followed."""

    def __init__(self, base_url: str, model: str, max_tokens: int | None, parallel: int) -> None:
        self._url, query = _address(base_url)
        self._model, self._max_tokens, self._parallel = model, max_tokens, parallel
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} holds a line break or another character that no key has.")
        self._secrets = [self._key, *(value for value in query.values() if len(value) >= _SHORTEST_SECRET)]
        self._limit_name, self._n_tries, self._has_answered = _LIMIT_NAMES[0], 0, False
        self._openai = openai = import_extra("openai", "chat", "--base_url")
        hooks = {"request": [self._before_a_try], "response": [self._after_an_answer]}
        # The client would send this server the account and the headers that are set there for another.
        with patch.dict(os.environ, {k: v for k, v in os.environ.items() if not k.startswith("OPENAI_")}, clear=True):
            self._client = openai.OpenAI(
                base_url=self._url,
                default_query=query,
                api_key=self._key or "none",
                max_retries=N_RETRIES,
                timeout=openai.Timeout(TIMEOUT, connect=10),
                http_client=openai.DefaultHttpxClient(follow_redirects=False, event_hooks=hooks),
            )

    def replies(self, lines: Sequence[Line]) -> Generator[Reply, None, None]:
        n_failures = 0
        with self._client, ThreadPool(self._parallel) as pool:  # unlike an executor's, its threads let Ctrl-C pass
            for reply in pool.imap_unordered(self._reply_to, lines):
                yield reply
                n_failures = n_failures + 1 if reply.failure else 0
                if n_failures == _MOST_FAILURES_IN_A_ROW:
                    raise UserError(f"{n_failures} rows in a row failed at {self._url}: {reply.failure}.")

    def _before_a_try(self, request: object) -> None:
        """A mistyped address is not worth a minute of waiting."""
        self._n_tries += 1
        if not self._has_answered and self._n_tries > _TRIES_TO_REACH * self._parallel:
            raise _GiveUp

    def _after_an_answer(self, response: object) -> None:
        self._has_answered = True

    def _reply_to(self, line: Line) -> Reply:
        try:
            return self._reply_in(self._answer_to(line), line)
        except self._openai.APIStatusError as error:
            return self._reply_for(error, line)
        except (self._openai.APIConnectionError, _GiveUp) as error:
            if not self._has_answered:
                raise UserError(f"{self._url} cannot be reached. Check --base_url.") from None
            return Reply(line, failure=f"the server gave no answer ({type(error).__name__})")

    def _answer_to(self, line: Line) -> str:
        """Some servers pass over max_completion_tokens in silence, and those that insist on it say so."""

        def ask(limit_name: str) -> str:
            return self._client.chat.completions.with_raw_response.create(
                model=self._model,
                messages=[{"role": "user", "content": line.prompt}],
                extra_headers={} if self._key else {"Authorization": self._openai.omit},
                **({} if self._max_tokens is None else {limit_name: self._max_tokens}),
            ).text

        try:
            return ask(self._limit_name)
        except (self._openai.BadRequestError, self._openai.UnprocessableEntityError) as error:
            if self._max_tokens is None or not any(name in error.response.text for name in _LIMIT_NAMES):
                raise
        answer = ask(_LIMIT_NAMES[1])
        self._limit_name = _LIMIT_NAMES[1]
        return answer

    def _reply_in(self, answer: str, line: Line) -> Reply:
        try:
            completion = json.loads(answer)
            choice = completion["choices"][0]
            content, reason = choice["message"].get("content") or "", (choice.get("finish_reason") or "").lower()
            parts = content if isinstance(content, list) else [{"text": content}]
            text = "".join(part["text"] for part in parts if part.get("type", "text") in ("text", "output_text"))
            is_refused = reason in _REFUSED or any(part.get("refusal") for part in (choice["message"], *parts))
            n_tokens = (completion.get("usage") or {}).get("completion_tokens") or 0
            is_cut_off = reason not in _WHOLE if reason else n_tokens >= (self._max_tokens or n_tokens + 1)
        except (ValueError, LookupError, TypeError, AttributeError):
            return Reply(line, failure=f"the answer is no chat completion ({self._excerpt(answer)})")
        return Reply(line, text, is_cut_off, is_refused)

    def _reply_for(self, error: Any, line: Line) -> Reply:
        """Raises, unless the trouble may be this row's alone."""
        status, wait = error.status_code, error.response.headers.get("Retry-After")
        if error.code == "content_filter":
            return Reply(line, is_refused=True)
        if status in (401, 403):  # such an answer may quote the key by its ends
            advice = f"Check the key in {KEY_VARIABLE}." if self._key else f"Put a key in {KEY_VARIABLE}."
            raise UserError(f"{self._url} answered with status {status} (not authorised). {advice}")
        cause = f"status {status} ({self._excerpt(error.response.text)})"
        if wait and status in (429, 503):  # longer than the client waits, or time after time
            raise UserError(f"{self._url} answered with {cause}, and Retry-After: {self._excerpt(wait)}. Try later.")
        if status in _ABOUT_ONE_ROW or status >= 500:
            return Reply(line, failure=cause)
        raise UserError(f"{self._url} answered with {cause}. Check --model, and --base_url, which usually ends in /v1.")

    def _excerpt(self, text: str) -> str:
        for secret in filter(None, self._secrets):
            text = text.replace(secret, "<key>")
        return " ".join(text.split())[:200] or "no content"


def _address(base_url: str) -> tuple[str, dict[str, str]]:
    """Apart from its query, which may hold a secret and is never shown."""
    try:
        parts = urlsplit(base_url.strip())
        is_address = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_address = False
    if not is_address or parts.fragment or not base_url.strip().isprintable():
        raise UserError("--base_url must be an address such as http://localhost:8080/v1.")
    if "@" in parts.netloc:
        raise UserError(f"--base_url takes no password. Put the key in {KEY_VARIABLE}.")
    url = parts._replace(query="").geturl().rstrip("/").removesuffix("/chat/completions")
    return url, dict(parse_qsl(parts.query, keep_blank_values=True))
