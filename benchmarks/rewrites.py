"""How well a language model rewrites CEBaB's reviews for the other kind of service, beside its crowd workers' edits.

Both rewrite the same reviews. The other reviews of the sheet stay blank, and serve only to fit the probe.
"""

import argparse
from pathlib import Path

import pandas as pd

import cdplugin
from cdplugin.cli.main import main
from cdplugin.worksheets.sheet import COLUMNS, row_id, task_of

CONTEXTS = ("that the service was bad", "that the service was good")


def sheet_of_people() -> pd.DataFrame:
    """A row for every original review, with the crowd's rewrite where there is one."""
    dataset, rows = cdplugin.get_dataset("cebab", path="data/cebab.jsonl.gz"), []
    for i in dataset.get_subset("train").indices:
        text, z = dataset.get_input(i), int(dataset.rows.z.codes[i])
        assumed, target = CONTEXTS[z], CONTEXTS[1 - z]
        rewrite = next(iter(dataset.editor.outcomes(text, assumed=z, target=1 - z)), "")
        rows.append((row_id("l", text, assumed, target), text, assumed, target, task_of(assumed, target), rewrite))
    return pd.DataFrame(rows, columns=COLUMNS).drop_duplicates("id")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to cdplugin worksheet fill.")
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("runs/rewrites"), help="the sheets stay here, to be read")
    given, flags = parser.parse_known_args()
    given.out.mkdir(parents=True)
    whole, asked = sheet_of_people(), given.out / "asked.csv"
    by_people = whole[whole.rewrite != ""].sample(given.rows, random_state=0)
    by_people.assign(rewrite="").to_csv(asked, index=False)
    if status := main(["worksheet", "fill", str(asked), *flags]):
        raise SystemExit(status)
    others = whole.drop(by_people.index).assign(rewrite="")
    for name, part in (("model", pd.read_csv(asked, keep_default_na=False)), ("people", by_people)):
        print(f"\nBy the {name}:", flush=True)
        pd.concat([part, others]).to_csv(sheet := given.out / f"{name}.csv", index=False)
        main(["worksheet", "import", str(sheet), "--out", str(given.out / f"{name}_rewrites.csv")])
