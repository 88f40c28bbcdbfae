import csv
import sys

ParseKwargs = save_model = NotImplemented  # the adapter brings its own


class Logger:
    def write(self, msg):
        sys.stdout.write(msg)


class BatchLogger:
    def __init__(self, csv_path, mode="w", use_wandb=False):
        self.mode, self.writer = mode, None
        self.file = open(csv_path, mode)  # noqa: SIM115

    def setup(self, row):
        self.writer = csv.DictWriter(self.file, list(row))
        if not self.file.tell():
            self.writer.writeheader()

    def log(self, row):
        if self.writer is None:
            self.setup(row)
        self.writer.writerow(row)
        self.file.flush()


def get_model_prefix(dataset, config):
    return f"{config.log_dir}/{config.dataset.rpartition(':')[2]}_"


def file_for(config, name):
    return get_model_prefix(None, config) + name
