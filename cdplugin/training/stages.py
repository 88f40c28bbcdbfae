"""Earlier stages that an algorithm trains from its `prepare`. Each is an ordinary run in stages/N."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cdplugin.algorithms.base import Algorithm, TrainingSummary
from cdplugin.core.errors import UserError
from cdplugin.core.global_state import seeded
from cdplugin.data.stored import FORMAT, RESULTS, STAGE_OUTPUTS, STAGES, check_format
from cdplugin.evaluation.predictions import Predictions
from cdplugin.runs.config import RunConfig
from cdplugin.runs.flags import arguments_of
from cdplugin.runs.ownership import files_of_run, is_stage
from cdplugin.runs.upgrade import read_record
from cdplugin.runs.weights import load_tensors, save_tensors
from cdplugin.training.hooks import TRAIN, VAL, AttributeUse, own_hook, use_of

# Trains or resumes a stage with these flags in this folder, and returns its last logits for these rows.
TrainStage = Callable[[Mapping[str, Any], Path, np.ndarray], np.ndarray]
# A stage takes over the flags that were typed for its run, but for these.
NOT_INHERITED = ("algorithm", "algorithm_kwargs", "log_dir", "resume", "overwrite", "use_wandb", "wandb_kwargs")
_SHARED_WITH_THE_RUN = (
    *("dataset", "dataset_kwargs", "root_dir", "download", "version", "split_scheme", "frac"),
    *("attribute_labels", "infer_attribute"),
    *("wilds_dir", "device", "precision", "log_dir", "resume", "overwrite", "eval_only", "eval_epoch"),
)
log = logging.getLogger(__name__)


class Stages:
    """The `run_stage` that an algorithm is given. `on_main` runs an action on one process only."""

    def __init__(
        self,
        config: RunConfig,
        train: TrainingSummary,
        train_stage: TrainStage,
        on_main: Callable[[Callable[[], None]], None] = lambda action: action(),
    ) -> None:
        self._config, self._train, self._train_stage, self._on_main = config, train, train_stage, on_main
        self._count = 0
        self._use: AttributeUse | None = None
        self.train_seconds = 0.0

    def prepare(self, algorithm: Algorithm, device: torch.device) -> bool:
        """Whether the algorithm has that hook. What it draws is the same in every process, and on every resume."""
        prepare = own_hook(algorithm, "prepare")
        if prepare is None:
            return False
        self._use = use_of(algorithm)
        with seeded(self._config.seed, device):
            prepare(self)
        return True

    def __call__(self, algorithm: str = "ERM", **flags: Any) -> Predictions:
        for name in flags:
            if name in _SHARED_WITH_THE_RUN:
                raise UserError(f"run_stage takes no {name}: a stage shares its run's data, device and folder.")
        own_options = self._config.algorithm_kwargs, self._config.given_options("algorithm_kwargs")
        has_same_options = flags.get("algorithm_kwargs", {}) in own_options
        if algorithm == self._config.algorithm and has_same_options:
            raise UserError(f"{algorithm} asks for a stage of itself with the same options, which would never end.")
        folder, flags = Path(self._config.log_dir, STAGES, str(self._count)), {"algorithm": algorithm, **flags}
        arguments, path = arguments_of(flags), folder / STAGE_OUTPUTS
        if not path.exists():
            self._train_and_keep(flags, folder)
        # Kept apart from the stage's model, so that a resumed run builds on the very same numbers.
        outputs = load_tensors(path)
        check_format(path, outputs.get("format"))
        if outputs["arguments"] != arguments:
            raise UserError(
                f"The stage in {folder} was trained with {' '.join(outputs['arguments'])}, and the algorithm now asks "
                f"for {' '.join(arguments)}. Restore that, or use another --log_dir."
            )
        self._count += 1
        self.train_seconds += outputs["train_seconds"]
        predictions = Predictions.of(self._train.rows, outputs["logits"].numpy())
        if self._use is None:
            return predictions
        if (folder / RESULTS).exists():  # only its last epoch counts, so what selected an epoch does not
            self._use.requires |= {TRAIN, VAL} & set(read_record(folder / RESULTS)["requires"])
        return self._use.record(predictions)

    def _train_and_keep(self, flags: Mapping[str, Any], folder: Path) -> None:
        def check_room() -> None:
            if files_of_run(folder, self._config.dataset, self._config.seed) and not is_stage(folder):
                raise UserError(f"{folder} holds a run of yours, where a stage would go. Choose another --log_dir.")

        def keep() -> None:
            seconds = read_record(folder / RESULTS)["train_seconds"]
            content = {"arguments": arguments_of(flags), "logits": torch.from_numpy(logits), "train_seconds": seconds}
            save_tensors(folder / STAGE_OUTPUTS, {"format": FORMAT, **content})

        self._on_main(check_room)
        log.info("Stage %d of %s trains in %s.", self._count, self._config.algorithm, folder)
        logits = self._train_stage(flags, folder, self._train.id)
        self._on_main(keep)
        log.info("Stage %d has finished, and %s goes on.", self._count, self._config.algorithm)
