"""Each ratio of ours to a peer, beside the rate at which this processor multiplies matrices.

    python benchmarks/speed.py --wilds_dir PATH --earlier PATH --short_reviews FILE --root_dir data

A part whose data is not given is left out. Other flags go to every training run, such as --model FOLDER.
"""

import argparse
import tempfile
from contextlib import chdir

PARTS = ["steps", "tables", "rows", "features"]


def parsed() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--short_reviews", help="an Amazon review file, for suffix_amazon")
    parser.add_argument("--long_reviews", help="a review file with categories, for amazon_books")
    parser.add_argument("--root_dir", default="data", help="where Waterbirds is")
    parser.add_argument("--wilds_dir", help="a WILDS checkout to compare with")
    parser.add_argument("--earlier", help="a checkout of an earlier cdplugin to compare with")
    parser.add_argument("--images", action=argparse.BooleanOptionalAction, default=True, help="train a ResNet-18 too")
    parser.add_argument("--steps", type=int, default=50, help="timed steps on short reviews and on images")
    parser.add_argument("--long_steps", type=int, default=15, help="on long reviews, where one takes a CPU over 10 s")
    parser.add_argument("--image_models", nargs="*", default=["timm/resnet50.a1_in1k", "facebook/dinov2-small"])
    parser.add_argument("--text_model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--turns", type=int, default=6, help="of each encoder, on 128 images or 640 texts")
    parser.add_argument("--size", type=float, default=1.0, help="a share of the rows, in every part but steps")
    return parser.parse_known_args()


def growth(size: float) -> str:
    """What ten times the rows cost in training."""
    from scale import rows

    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        return rows(size)


def main() -> None:
    # Not at the top, since each contender's process imports this file, and may need another wilds or cdplugin.
    import extraction
    import rates
    import steps
    import tables

    from cdplugin.core.devices import keep_freed_memory

    options, flags = parsed()
    print(rates.report(), flush=True)
    if "steps" in options.parts:
        for text in steps.reports(options, flags):
            print(f"\n{text}", flush=True)
    if "tables" in options.parts:
        print(f"\n{tables.report(options.size)}", flush=True)
    if "rows" in options.parts:
        print(f"\n{growth(options.size)}", flush=True)
    if "features" in options.parts:
        keep_freed_memory()  # as a command does. It comes last, since `fit` does not.
        print(f"\n{extraction.report(options)}")


if __name__ == "__main__":
    main()
