"""How each contender of steps.py trains and evaluates. Each calls `pause` after every step."""

import runpy
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

Pause = Callable[..., None]
BATCH_SIZE = 16


class Case(NamedTuple):
    """What every contender is told, beside the flags."""

    wilds_dir: str | None
    earlier: str | None
    n_steps: int


def synchronise() -> None:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()


def shared_rows(n_train: int, n_test: int, options: Case) -> tuple[list[np.ndarray], np.ndarray]:
    """The training batches and test rows that every contender gets, as positions in their splits."""
    rng, n_rows = np.random.default_rng(0), options.n_steps * BATCH_SIZE
    batches = np.split(rng.choice(n_train, n_rows, n_rows > n_train), options.n_steps)
    return batches, rng.permutation(n_test)[: n_rows // 2]


def ours(flags: list[str], options: Case, pause: Pause, algorithm: str = "ERM") -> None:
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from cdplugin.cli.run_expt import parse_flags
    from cdplugin.core.devices import chosen_device, keep_freed_memory
    from cdplugin.datasets.interface import splits_of
    from cdplugin.hosts.builtin.learner import Learner
    from cdplugin.hosts.builtin.runner import dataset_of
    from cdplugin.models.preprocessing import to_device
    from cdplugin.runs.settings import resolve
    from cdplugin.training.processes import Processes
    from cdplugin.training.run import TrainingRun

    config = resolve(parse_flags([*flags, f"--algorithm={algorithm}"]))
    processes = Processes(chosen_device(config.device[0] if config.device else None))
    if processes.on_cuda:  # as in a run
        torch.backends.cudnn.deterministic = True
    else:
        keep_freed_memory()
    dataset = dataset_of(config)
    splits = splits_of(dataset, config.frac)
    run = TrainingRun(config, processes)
    run.adopt(dataset)
    learner = Learner(run, splits)
    batches, test = shared_rows(len(splits["train"]), len(splits["test"]), options)
    flops_per_unit = 0.0
    for i, step in enumerate(learner.batches(0, positions=batches)):
        learner.learn(step)
        if i == 0 and algorithm == "ERM":  # counted once, and scaled by size; backward is twice forward
            with FlopCounterMode(display=False) as counter, torch.no_grad():
                learner.model(to_device(step.x, learner.processes.device))
            flops_per_unit = 3 * counter.get_total_flops() / sum(getattr(step.x, "lengths", [1]))
        pause("train", BATCH_SIZE, flops_per_unit * sum(getattr(step.x, "lengths", [1])))
    if algorithm == "ERM":
        learner.predict(learner.evaluation_batches(splits["test"][test]))
        pause("eval", len(test))


def earlier(flags: list[str], options: Case, pause: Pause) -> None:
    """Another checkout of cdplugin, through its own copy of this file."""
    assert "cdplugin" not in sys.modules
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(options.earlier))
    runpy.run_path(f"{options.earlier}/benchmarks/contenders.py")["ours"](flags, options, pause)


def wilds(flags: list[str], options: Case, pause: Pause) -> None:
    """The checkout's own script builds everything; only its choice of batches is replaced."""
    import cdplugin

    sys.dont_write_bytecode = True
    sys.argv = ["run_expt.py", *flags, "--root_dir=data"]
    cdplugin.register(options.wilds_dir)
    import torch
    import train

    def timed(algorithm: Any, datasets: Any, config: Namespace, **_: Any) -> None:
        subsets = {split: datasets[split]["loader"].dataset for split in ("train", "test")}
        batches, test = shared_rows(len(subsets["train"]), len(subsets["test"]), options)
        algorithm.train()
        for batch in torch.utils.data.DataLoader(subsets["train"], batch_sampler=batches, **config.loader_kwargs):
            algorithm.update(batch)
            pause("train", BATCH_SIZE)
        algorithm.eval()
        with torch.no_grad():
            for batch in torch.utils.data.DataLoader(subsets["test"], BATCH_SIZE, sampler=test, **config.loader_kwargs):
                algorithm.evaluate(batch)
        pause("eval", len(test))

    train.train = timed
    runpy.run_path(f"{options.wilds_dir}/examples/run_expt.py", run_name="__main__")


def trainer(flags: list[str], options: Case, pause: Pause, grouped: bool = False) -> None:
    """Padding per batch, fused AdamW and bf16 where there is any, on texts that were tokenised beforehand."""
    import torch
    import transformers

    from cdplugin.cli.run_expt import parse_flags
    from cdplugin.core.devices import best_device, has_bf16
    from cdplugin.datasets.interface import splits_of
    from cdplugin.hosts.builtin.runner import dataset_of
    from cdplugin.models.hub import model_folder
    from cdplugin.runs.settings import resolve

    config = resolve(parse_flags(flags))
    dataset = dataset_of(config)
    splits = splits_of(dataset, config.frac)
    batches, test = shared_rows(len(splits["train"]), len(splits["test"]), options)
    folder = model_folder(config.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def encoded(rows: np.ndarray) -> list[dict[str, Any]]:
        tokenize = partial(tokenizer, truncation=True, max_length=config.max_token_length)
        return [{**tokenize(dataset.get_input(row)), "labels": int(dataset.y_array[row])} for row in rows]

    rows = encoded(splits["train"][np.concatenate(batches)])
    if grouped:  # the timed rows sorted by length, which is the best that grouping can do
        rows[BATCH_SIZE:] = sorted(rows[BATCH_SIZE:], key=lambda row: -len(row["input_ids"]))

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_: Any) -> Any:
            return torch.utils.data.SequentialSampler(rows)

    class PauseEachStep(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            pause("train", BATCH_SIZE)

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    arguments = transformers.TrainingArguments(
        config.log_dir,
        per_device_train_batch_size=BATCH_SIZE,
        per_device_eval_batch_size=BATCH_SIZE,
        learning_rate=config.lr,
        weight_decay=config.weight_decay,
        num_train_epochs=1,
        optim="adamw_torch_fused",
        bf16=has_bf16(best_device()),
        use_cpu=best_device().type == "cpu",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=dataset.n_classes)
    collator, held_out = transformers.DataCollatorWithPadding(tokenizer), encoded(splits["test"][test])
    loop = InOrder(model, arguments, collator, rows, callbacks=[PauseEachStep()])
    loop.train()
    if not grouped:
        pause("untimed", 0)
        loop.predict(held_out)
        pause("eval", len(test))


CONTENDERS: dict[str, Callable[[list[str], Case, Pause], None]] = {
    "WILDS": wilds,
    "Trainer": trainer,
    "Trainer, grouped by length": partial(trainer, grouped=True),
    "earlier": earlier,
    "ours": ours,
    "ours, fp32": lambda flags, options, pause: ours([*flags, "--precision=fp32"], options, pause),
    "ours, PriorCorrectedERM": partial(ours, algorithm="PriorCorrectedERM"),
    "ours, FullCDA": partial(ours, algorithm="FullCDA"),
}
