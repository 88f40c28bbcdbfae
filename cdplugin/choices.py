"""Words that both a command and its code must know. They stand apart so that --help imports nothing heavy."""

from typing import Literal

PriorKind = Literal["paper", "balanced"]
ContextSource = Literal["auto", "exact", "columns", "learned", "recorded"]
Contexts = Literal["sample", "likely"]
Missing = Literal["error", "drop"]
KEEP = ("best", "all", "none")
PER_STEP_SCHEDULES = ("linear_schedule_with_warmup", "cosine_schedule_with_warmup")
RULES = {
    "val_metric": "Epoch and options with the best validation score on the run's own --val_metric.",
    "worst_group": "Epoch and options with the best validation worst-group accuracy.",
    "average": "Epoch and options with the best validation average accuracy.",
    "last_epoch": "The last epoch, and the options whose validation score is best there.",
}
