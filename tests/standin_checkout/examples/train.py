from pathlib import Path

import torch
from utils import file_for, save_model


def one_pass(algorithm, part, epoch, is_training):
    algorithm.train(is_training)
    batches = [(algorithm.update if is_training else algorithm.evaluate)(batch) for batch in part["loader"]]
    logits, y, metadata = (torch.cat([batch[key] for batch in batches]) for key in ("y_pred", "y_true", "metadata"))
    results, _ = part["dataset"].eval(logits.argmax(1), y, metadata)
    part["eval_logger"].log({"epoch": epoch, **results})
    part["algo_logger"].log({"epoch": epoch, "objective": batches[0]["objective"]})
    return results, logits.argmax(1)


def run_epoch(algorithm, dataset, general_logger, epoch, config, train):
    return one_pass(algorithm, dataset, epoch, train)


def write_pred(config, split, name, pred):
    Path(file_for(config, f"split:{split}_seed:0_epoch:{name}_pred.csv")).write_text(
        "".join(f"{k}\n" for k in pred.tolist())
    )


def train(algorithm, datasets, general_logger, config, epoch_offset, best_val_metric):
    sign = -1 if config.val_metric_decreasing else 1
    for epoch in range(epoch_offset, config.n_epochs):
        run_epoch(algorithm, datasets["train"], general_logger, epoch, config, train=True)
        for split in ["val", *(split for split in datasets if split not in ("train", "val"))]:
            results, pred = run_epoch(algorithm, datasets[split], general_logger, epoch, config, train=False)
            if split == "val":
                is_best = best_val_metric is None or sign * results[config.val_metric] > sign * best_val_metric
                best_val_metric = results[config.val_metric] if is_best else best_val_metric
            for name in ["last", "best"] if is_best else ["last"]:
                if split == "val":
                    save_model(algorithm, epoch, best_val_metric, file_for(config, f"seed:0_epoch:{name}_model.pth"))
                write_pred(config, split, name, pred)


def evaluate(algorithm, datasets, epoch, general_logger, config, is_best):
    for split, part in datasets.items():
        pred = one_pass(algorithm, part, epoch, False)[1]
        if split == "train":
            continue
        for name in [epoch, "best"] if is_best else [epoch]:
            write_pred(config, split, name, pred)
