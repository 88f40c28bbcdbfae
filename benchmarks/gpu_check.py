"""The CUDA tests and a speed benchmark, with no network and no data: python benchmarks/gpu_check.py

The encoders are randomly initialised, and the reviews are generated. Without a GPU the tests skip and the
benchmark times the CPU on short reviews only. Each part has a time limit, and together they end
within eight minutes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

ROOT = Path(__file__).resolve().parent.parent
SECONDS_FOR_TESTS, SECONDS_FOR_SPEED = 200, 240


def write_model_and_reviews(folder: Path, is_tiny: bool) -> None:
    """DistilBERT's shape, and reviews whose lengths are spread as real ones are."""
    words = ["the", "and", *(f"w{i}" for i in range(30_000))]
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##xxxx", "##yyyy", *words]
    tokenizer = transformers.DistilBertTokenizer(vocab={word: i for i, word in enumerate(vocabulary)})
    sizes = {"dim": 16, "hidden_dim": 16, "n_heads": 2, "n_layers": 1} if is_tiny else {}
    transformers.logging.disable_progress_bar()
    transformers.DistilBertModel(transformers.DistilBertConfig(**sizes)).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    rng = np.random.default_rng(0)
    with (folder / "reviews.jsonl").open("w") as file:
        for i in range(6000):
            text = " ".join(words[k] for k in rng.zipf(1.3, 5 + int(rng.lognormal(4.4, 0.8))) % len(words))
            review = {"reviewText": text, "overall": 1 + 4 * (i % 2), "category": ["Books", "Tools"][i // 2 % 2]}
            print(json.dumps(review), file=file)


def passes(title: str, arguments: list[str], seconds: int, folder: Path) -> bool:
    print(f"\n== {title}", flush=True)
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline"}
    try:
        return subprocess.run([sys.executable, *arguments], cwd=folder, env=offline, timeout=seconds).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"Stopped at the limit of {seconds} seconds.")
        return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="only try the benchmark out, on a tiny model")
    is_tiny, has_gpu = parser.parse_args().tiny, torch.cuda.is_available()
    outcomes = []
    if not is_tiny:
        outcomes.append(passes("CUDA tests", ["-m", "pytest", "-q", "-m", "cuda"], SECONDS_FOR_TESTS, ROOT))
    with tempfile.TemporaryDirectory() as scratch:
        write_model_and_reviews(Path(scratch), is_tiny)
        speed = [str(ROOT / "benchmarks/speed.py"), "--parts=steps", "--no-images", "--model=model"]
        speed += ["--short_reviews=reviews.jsonl"]
        speed += ["--long_reviews=reviews.jsonl", "--steps=200", "--long_steps=50"] if has_gpu else ["--steps=4"]
        outcomes.append(passes("Speed", speed, SECONDS_FOR_SPEED, Path(scratch)))
    print(f"Device: {torch.cuda.get_device_name(0)}" if has_gpu else "There is no CUDA GPU here, so no CUDA code ran.")
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    raise SystemExit(main())
