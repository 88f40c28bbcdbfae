"""Weights & Biases."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cdplugin.core.errors import import_extra
from cdplugin.hosts.builtin.wilds_files import Row
from cdplugin.runs.folder import RunFolder

_KEY = "WANDB_API_KEY"


class Wandb:
    """Logs each CSV row under the keys that WILDS uses."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._wandb = folder, import_extra("wandb", "wandb", "--use_wandb")

    @contextmanager
    def running(self) -> Iterator[None]:
        config = self._folder.config
        with ExitStack() as stack:
            if config.wandb_api_key_path:
                stack.enter_context(_with_key(Path(config.wandb_api_key_path).read_text().strip()))
            options = {"dir": config.log_dir, "config": config.as_stored(), **self._folder.wandb_options()}
            self._run = self._wandb.init(**options)
            stack.callback(self._run.finish)
            yield

    def log(self, table: str, row: Row) -> None:
        self._run.log({f"{table}/{key}": value for key, value in row.items()})


@contextmanager
def _with_key(key: str) -> Iterator[None]:
    previous = os.environ.get(_KEY)
    os.environ[_KEY] = key
    try:
        yield
    finally:
        del os.environ[_KEY]
        if previous is not None:
            os.environ[_KEY] = previous
