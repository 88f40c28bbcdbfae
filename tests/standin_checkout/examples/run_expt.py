import argparse
from pathlib import Path

import torch
import wilds
from algorithms.initializer import initialize_algorithm
from configs import supported
from configs.utils import populate_defaults
from train import evaluate, train
from transforms import initialize_transform
from utils import BatchLogger, Logger, ParseKwargs, file_for
from wilds.common.data_loaders import get_eval_loader, get_train_loader
from wilds.common.grouper import CombinatorialGrouper

UNSET = """val_metric_decreasing eval_epoch eval_splits scheduler_metric_name max_token_length target_resolution
resize_scale additional_train_transform transform use_data_parallel load_featurizer_only pretrained_model_path"""


def parse():
    parser = argparse.ArgumentParser()
    parser.add_argument("-d", "--dataset", choices=wilds.supported_datasets, required=True)
    parser.add_argument("--algorithm", choices=supported.algorithms, required=True)
    parser.add_argument("--model", choices=supported.models)
    for name, kind in {
        "root_dir": str,
        "log_dir": str,
        "val_metric": str,
        "scheduler": str,
        "weight_decay": float,
        "n_epochs": int,
        "batch_size": int,
        "frac": float,
        "seed": int,
    }.items():
        parser.add_argument(f"--{name}", type=kind)
    for name in ("dataset", "model", "loader"):
        parser.add_argument(f"--{name}_kwargs", nargs="*", action=ParseKwargs, default={})
    for name in ("resume", "eval_only"):
        parser.add_argument(f"--{name}", action="store_true")
    parser.set_defaults(
        **dict.fromkeys(UNSET.split()), **dict.fromkeys(["save_last", "save_pred", "evaluate_all_splits"], True)
    )
    parser.set_defaults(seed=0, frac=1.0, log_dir="logs")
    return parser.parse_args()


def main():
    config = populate_defaults(parse())
    config.device = torch.device("cpu")
    torch.manual_seed(config.seed)
    dataset = wilds.get_dataset(dataset=config.dataset, root_dir=config.root_dir, **config.dataset_kwargs)
    transform = initialize_transform(transform_name=config.transform, config=config, dataset=dataset, is_training=True)
    parts, mode = {}, "a" if config.resume or config.eval_only else "w"
    for split in dataset.split_dict:
        subset = dataset.get_subset(split, config.frac, transform)
        make = get_train_loader if split == "train" else get_eval_loader
        loader = make(loader="standard", dataset=subset, batch_size=config.batch_size, **config.loader_kwargs)
        loggers = {
            f"{kind}_logger": BatchLogger(f"{config.log_dir}/{split}_{kind}.csv", mode) for kind in ("eval", "algo")
        }
        parts[split] = {"split": split, "dataset": subset, "loader": loader, **loggers}
    algorithm = initialize_algorithm(
        config=config, datasets=parts, train_grouper=CombinatorialGrouper(dataset, config.groupby_fields)
    )
    saved, path = (
        {"epoch": -1, "best_val_metric": None},
        file_for(config, f"seed:0_epoch:{'best' if config.eval_only else 'last'}_model.pth"),
    )
    if mode == "a" and Path(path).exists():
        saved = torch.load(path)
        algorithm.load_state_dict(saved["algorithm"])
    common = {"algorithm": algorithm, "datasets": parts, "general_logger": Logger(), "config": config}
    if config.eval_only:
        evaluate(**common, epoch=saved["epoch"], is_best=True)
    else:
        train(**common, epoch_offset=saved["epoch"] + 1, best_val_metric=saved["best_val_metric"])


if __name__ == "__main__":
    main()
