"""Prepares and cuts texts as training did. A pipeline cuts none unless it is told to on every use."""

import re
import unicodedata
from typing import Any

import transformers


class RunTokenizer(transformers.PreTrainedTokenizerFast):
    """`text_prompt` and `hidden_markers` are in tokenizer_config.json."""

    def __call__(self, text: Any, text_pair: Any = None, **options: Any) -> Any:
        first = self._prepared(text, self.init_kwargs["text_prompt"])
        return super().__call__(first, self._prepared(text_pair, ""), **{"truncation": True, **options})

    def _prepared(self, text: Any, prompt: str) -> Any:
        if isinstance(text, tuple) and len(text) == 2:
            return self._prepared(text[0], prompt), self._prepared(text[1], "")
        if not isinstance(text, str):
            return text if text is None else [self._prepared(one, prompt) for one in text]
        text = unicodedata.normalize("NFC", text.strip().replace("\r\n", "\n"))
        if markers := self.init_kwargs["hidden_markers"]:  # a typed </s> must not pass for the end of the text
            text = re.sub(markers, lambda found: f"{found[0][:-1]} {found[0][-1]}", text)
        return prompt + text
