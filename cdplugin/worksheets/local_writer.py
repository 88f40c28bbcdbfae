"""A Hugging Face language model that rewrites on this machine."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from cdplugin.core.devices import best_device
from cdplugin.core.errors import UserError, first_line
from cdplugin.models.hub import model_folder
from cdplugin.models.huggingface import quietly
from cdplugin.worksheets.sheet import Line
from cdplugin.worksheets.writers import Reply, prompt_of

_ROWS_A_BATCH = 8


class LocalWriter:
    """Decodes greedily. Without `max_tokens`, an answer may be twice as long as its text, and 32 tokens more."""

    @quietly()
    def __init__(self, name: str, max_tokens: int | None) -> None:
        folder, self._max_tokens, self._device = model_folder(name), max_tokens, best_device()
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            if not config.is_encoder_decoder and not self._tokenizer.chat_template:
                raise UserError(f"{name} has no chat template, so it follows no instructions. Name an instruct model.")
            auto = (
                transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
            )
            dtype = "float32" if self._device.type == "cpu" else "auto"
            self._model: Any = auto.from_pretrained(folder, dtype=dtype, trust_remote_code=False)
            self._model.to(self._device)
        except UserError:
            raise
        except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
            cause = first_line(error)
            raise UserError(f"The model {name} cannot write text: {cause}") from None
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
        with torch.inference_mode():
            written = self._model.generate(**batch, **greedily, **marks)
        start = longest if self._continues_prompt else 1  # a decoder begins with a token of its own
        for line, limit, tokens in zip(lines, limits, written[:, start:].tolist(), strict=True):
            end = next((i for i, token in enumerate(tokens[:limit]) if token in self._ends), None)
            yield Reply(line, self._tokenizer.decode(tokens[:end], skip_special_tokens=True), is_cut_off=end is None)

    def _tokens_of(self, line: Line) -> list[int]:
        if not self._tokenizer.chat_template:
            return self._tokenizer.encode(prompt_of(line))
        chat = [{"role": "user", "content": prompt_of(line)}]
        text = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        return self._tokenizer.encode(str(text), add_special_tokens=False)

    def _limit_of(self, line: Line) -> int:
        return self._max_tokens or 2 * len(self._tokenizer.tokenize(line.text)) + 32
