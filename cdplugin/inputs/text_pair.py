"""Two texts that are read together, such as a premise and a hypothesis."""

import json
from collections.abc import Iterable
from typing import Any

from cdplugin.inputs.base import InputKind
from cdplugin.inputs.text import TEXT

TextPair = tuple[str, str]


class TextPairKind(InputKind):
    """A cell is the tuple of the two texts. They train as single texts do."""

    name = "text_pair"
    option = TEXT.option
    own_flags = TEXT.own_flags
    transform_prefixes = TEXT.transform_prefixes
    defaults = TEXT.defaults
    recipe = TEXT.recipe
    is_in_files = False
    has_random_transforms = False
    coarse_name = "words"
    rows_a_shard = TEXT.rows_a_shard
    length_a_batch = TEXT.length_a_batch

    def holds(self, x: object) -> bool:
        return isinstance(x, tuple) and len(x) == 2 and all(isinstance(text, str) for text in x)

    def key(self, x: TextPair) -> bytes:
        return TEXT.key(json.dumps(x))

    def preview(self, x: TextPair) -> dict[str, str]:
        return {"text": " ‖ ".join(TEXT.preview(text)["text"] for text in x)}

    def coarse_features(self, inputs: Iterable[TextPair]) -> Any:
        from scipy import sparse

        return sparse.hstack([TEXT.coarse_features(side) for side in zip(*inputs, strict=True)], format="csr")

    def load(self, cell: TextPair) -> TextPair:
        return cell

    def lookup_key(self, cell_or_input: TextPair) -> str:
        return "\n".join(map(TEXT.lookup_key, cell_or_input))


TEXT_PAIR = TextPairKind()
