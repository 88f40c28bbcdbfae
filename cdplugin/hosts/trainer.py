"""Prior correction inside transformers.Trainer."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch.utils.data import Dataset
from transformers import Trainer

from cdplugin.algorithms.prior_corrected import PriorCorrectedLoss
from cdplugin.core.errors import UserError
from cdplugin.core.options import options_of

_INDEX = "prior_index"


class TrainerRows(Protocol):
    """A list of dicts, a torch dataset or a Hugging Face dataset."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Mapping[str, Any]: ...


class _Numbered(Dataset[dict[str, Any]]):
    """Adds its position to each row, by which the loss finds the row's prior."""

    def __init__(self, rows: TrainerRows) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {**self._rows[index], _INDEX: index}


class PriorCorrectedTrainer(Trainer):
    """A `transformers.Trainer` with the prior-corrected loss. Evaluation and prediction need no z.

    Args:
        arguments: Trainer's own.
        train_dataset: Rows that each have a "labels" or a "label".
        z: The attributes of those rows, with one column or several.
        options: Trainer's own, and `prior`, `tau`, `smoothing` and `estimator` as in `PriorCorrectedLoss`.

    Example:
        PriorCorrectedTrainer(model, training_arguments, train_dataset=rows, z=topics).train()
    """

    def __init__(self, *arguments: Any, train_dataset: TrainerRows, z: Any, **options: Any) -> None:
        prior_options = {key: options.pop(key) for key in options_of(PriorCorrectedLoss) if key in options}
        key = next((key for key in ("labels", "label") if key in train_dataset[0]), None)
        if key is None:
            raise UserError("The rows of train_dataset need a 'labels' or 'label' entry.")
        y = [int(train_dataset[i][key]) for i in range(len(train_dataset))]
        self._corrected = PriorCorrectedLoss(y, z, **{**prior_options, "reduction": "sum"})
        super().__init__(*arguments, train_dataset=_Numbered(train_dataset), **options)
        if self.args.label_smoothing_factor or self.compute_loss_func:
            raise UserError("Prior correction replaces the loss, so drop label_smoothing_factor and compute_loss_func.")
        # Trainer then counts the rows of a whole accumulated step, and leaves the division to us.
        self.model_accepts_loss_kwargs: bool = True

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        if _INDEX not in self._signature_columns:
            self._signature_columns.append(_INDEX)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if _INDEX not in inputs:
            if model.training:
                raise UserError(f"The data collator must pass {_INDEX!r} on, as transformers' own collators do.")
            return super().compute_loss(model, inputs, return_outputs)
        outputs = model(**{key: value for key, value in inputs.items() if key not in (_INDEX, "labels")})
        total = self._corrected(outputs["logits"].float(), inputs["labels"], index=inputs[_INDEX])
        if num_items_in_batch is None:
            loss = total / len(inputs["labels"])
        else:
            loss = total / num_items_in_batch
            if self.args.average_tokens_across_devices:  # the count covers all processes, whose gradients are averaged
                loss = loss * self.accelerator.num_processes
        return (loss, outputs) if return_outputs else loss

    def get_batch_samples(self, *arguments: Any, **options: Any) -> tuple[list[Any], Any]:
        batches, n_rows = super().get_batch_samples(*arguments, **options)
        if self.args.n_gpu > 1 and n_rows is not None:
            # Trainer fits its count to a loss on each GPU, but DataParallel gives ours the logits of all.
            n_rows = sum(len(batch["labels"]) for batch in batches)
        return batches, n_rows
