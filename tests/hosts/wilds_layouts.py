"""A few generated rows of each of WILDS's ten benchmarks, laid out as its download is."""

import ast
import json
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from tests import support

SPLITS = ["train", "val", "test", "id_val", "id_test"]


def _folder(name, version):
    folder = Path(f"data/{name}_v{version}")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"RELEASE_v{version}.txt").touch()
    return folder


def _image(path, seed, side=32):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(side, side, 3), dtype=np.uint8)).save(path)


def _constant(dataset, name):
    """A list of the checkout's, read without importing it."""
    tree = ast.parse(Path(support.REAL, f"wilds/datasets/{dataset}_dataset.py").read_bytes())
    return next(ast.literal_eval(n.value) for n in tree.body if isinstance(n, ast.Assign) and n.targets[0].id == name)


def amazon():
    support.write_wilds_amazon(n=200)


def civilcomments():
    support.write_civilcomments()


def camelyon17():
    folder = _folder("camelyon17", "1.0")
    rows = [{"tumor": i % 2, "center": i // 2 % 5, "slide": i % 7, "split": i // 30, "x_coord": i} for i in range(40)]
    for i in range(40):
        _image(folder / f"patches/patient_000_node_0/patch_patient_000_node_0_x_{i}_y_0.png", i, 96)
    pd.DataFrame(rows).assign(patient="000", node=0, y_coord=0).to_csv(folder / "metadata.csv")


def iwildcam():
    """As in the real one, a location belongs to one domain, and a species may be absent from a split."""
    folder, rows = _folder("iwildcam", "2.0"), []
    for i, (split, site, y, _) in enumerate(product(SPLITS, range(2), range(3), range(2))):
        location = site + 2 * {"val": 1, "test": 2}.get(split, 0)
        _image(folder / f"train/{i}.jpg", i)
        row = {"split": split, "location_remapped": location, "sequence_remapped": i // 2, "filename": f"{i}.jpg"}
        rows.append(row | {"y": min(y, 1) if split == "val" else y, "datetime": f"2013-06-05 05:44:{i:02}.000"})
    pd.DataFrame(rows).to_csv(folder / "metadata.csv")


def rxrx1():
    folder, rows = _folder("rxrx1", "1.0"), []
    experiments = {"HUVEC-01": "train", "HUVEC-02": "train", "RPE-01": "train", "HUVEC-03": "val", "RPE-02": "test"}
    for i, (experiment, sirna, site) in enumerate(product(experiments, range(4), (1, 2))):
        _image(folder / f"images/{experiment}/Plate1/B0{sirna}_s{site}.png", i)
        row = {"cell_type": experiment[:-3], "dataset": experiments[experiment], "experiment": experiment}
        rows.append(row | {"plate": 1, "well": f"B0{sirna}", "site": site, "sirna_id": sirna})
    pd.DataFrame(rows).to_csv(folder / "metadata.csv", index=False)


def fmow():
    """Some timestamps have fractions of a second, and some rows are sequestered."""
    folder, rows = _folder("fmow", "1.1"), []
    periods = [("train", 2010), ("train", 2011), ("val", 2011), ("test", 2011), ("val", 2014), ("test", 2017)]
    cells = product([("seq", 2012), *periods], ("KEN", "FRA", "ATA"), ("airport", "barn", "zoo"))
    for i, ((split, year), country, category) in enumerate(cells):
        _image(folder / f"images/rgb_img_{i}.png", i)
        timestamp = f"{year}-03-04T10:20:30{'.123' * (i % 2)}Z"
        rows.append({"split": split, "timestamp": timestamp, "country_code": country, "category": category})
    pd.DataFrame(rows).to_csv(folder / "rgb_metadata.csv", index=False)
    regions = pd.DataFrame({"alpha-3": ["KEN", "FRA"], "region": ["Africa", "Europe"]})
    regions.to_csv(folder / "country_code_mapping.csv", index=False)


def poverty():
    """WILDS sets 2,000 rows of the training countries aside, so there are more, and all share a few images."""
    folder, rng = _folder("poverty", "1.1"), np.random.default_rng(0)
    countries = ["ghana", "kenya"] * 1020 + ["benin"] * 8 + ["mali"] * 8
    columns = {"country": countries, "urban": rng.permutation(len(countries)) % 2 == 0}
    columns["urban"][-16:] = [True, False] * 8
    pd.DataFrame(columns | {"wealthpooled": rng.normal(size=len(countries))}).to_csv(folder / "dhs_metadata.csv")
    (folder / "images").mkdir()
    for i in range(len(countries)):
        path = folder / f"images/landsat_poverty_img_{i}.npz"
        if i < 7:
            np.savez(path, x=rng.normal(size=(8, 32, 32)).astype(np.float32))
        else:
            path.hardlink_to(path.with_name(f"landsat_poverty_img_{i % 7}.npz"))


def globalwheat():
    folder = _folder("globalwheat", "1.1")
    tables = ["official_train", "official_val", "official_test", "fixed_train_val", "fixed_train_test"]
    for number, table in enumerate(tables):
        names = [f"{table}{i}.png" for i in range(2 if number else 4)]
        for name in names:
            _image(folder / "images" / name, number, 64)
        boxes = ["4 4 30 30;34 20 60 50", "no_box", "10 10 40 40", "2 8 20 60"][: len(names)]
        rows = {"image_name": names, "BoxesString": boxes, "domain": [i % 2 + 2 * number for i in range(len(names))]}
        pd.DataFrame(rows).to_csv(folder / f"{table}.csv", index=False)
    sessions = pd.DataFrame({"name": _constant("globalwheat", "SESSIONS")})
    sessions = sessions.assign(country="France", location="Toulouse", development_stage="Filling")
    sessions.to_csv(folder / "metadata_domain.csv", sep=";", index=False)


def py150():
    """Also a tiny model, in a folder that has the name of the real one."""
    import transformers

    folder, rng = _folder("py150", "1.0"), np.random.default_rng(0)
    (names := folder / "metadata/repo_file_names").mkdir(parents=True)
    (folder / "processed").mkdir()
    pd.DataFrame({"repo_name": ["a/one", "b/two"], "id": [0, 1]}).to_csv(names / "repo_ids.csv", index=False)
    for split in ("train", "IDval", "OODval", "IDtest", "OODtest"):
        (names / f"{split}.txt").write_text("a/one/x.py\nb/two/y.py\n" * 6)
        (folder / f"processed/{split}_input.json").write_text(json.dumps(rng.integers(2, 40, (12, 9)).tolist()))
        kinds = [[-100, *rng.integers(7, size=7).tolist(), -100] for _ in range(12)]
        (folder / f"processed/{split}_input_tok_type.json").write_text(json.dumps(kinds))
    model = "microsoft/CodeGPT-small-py"
    config = transformers.GPT2Config(vocab_size=40, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(model)
    vocabulary = {"<|endoftext|>": 0} | {f"t{i}": i for i in range(1, 40)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(model)


def molpcba():
    """Each molecule is a chain of three atoms, with most of its 128 assays unmeasured."""
    folder, rng, n = Path("data/ogbg_molpcba"), np.random.default_rng(0), 48
    labels = np.full((n, 128), np.nan)
    labels[:, :3] = (np.arange(n)[:, None] // [1, 2, 4]) % 2
    tables = {
        "raw/edge": [[0, 1], [1, 2]] * n,
        "raw/edge-feat": rng.integers(2, size=(2 * n, 3)),
        "raw/node-feat": rng.integers(2, size=(3 * n, 9)),
        "raw/num-node-list": [3] * n,
        "raw/num-edge-list": [2] * n,
        "raw/graph-label": labels,
        "split/scaffold/train": range(32),
        "split/scaffold/valid": range(32, 40),
        "split/scaffold/test": range(40, n),
    }
    for name, values in tables.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(values).to_csv(folder / f"{name}.csv.gz", header=False, index=False)
    np.save(folder / "raw/scaffold_group.npy", np.arange(n) // 8)
    (folder / "RELEASE_v1.txt").touch()
