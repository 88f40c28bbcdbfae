import argparse

from domainbed import algorithms, command_launchers

parser = argparse.ArgumentParser()
parser.add_argument("command")
parser.add_argument("--algorithms", nargs="+", default=algorithms.ALGORITHMS)
names = parser.parse_args().algorithms
command_launchers.REGISTRY["dummy"](
    [f"python -m domainbed.scripts.train --algorithm {name} --hparams_seed 1" for name in names]
)
