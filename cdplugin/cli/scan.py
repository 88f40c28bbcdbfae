"""cdplugin scan."""

from pathlib import Path
from typing import Any, get_args

from cdplugin.cli.command import add_command, add_reading_flags
from cdplugin.core.options import Missing, Share
from cdplugin.runs.flags import typed_as


def add_to(commands: Any) -> None:
    parser = add_command(commands, "scan", print_scan)
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="a table, or a folder of shards or images")
    add("--label", metavar="COLUMN", required=True)
    add("--text", metavar="COLUMN", help="for pairs: a,b")
    add("--image", metavar="COLUMN")
    add("--features", metavar="COLUMNS", help="numbers, categories or a column of vectors")
    add("--model", help="a run's folder, a Hugging Face classifier, or module:function (default: a quick one)")
    add("--encoder", help="the pretrained model whose features are clustered (default: a ResNet-18 for images)")
    add("--prompt_model", metavar="MODEL", help="finds words for images, unless it is none (default: SigLIP)")
    add("--vocabulary", metavar="WORDS", help="further words for it to try, such as 'a ruler,a watermark'")
    add("--split", metavar="COLUMN", help="leaves out the rows that it marks as test, and finds leaks between splits")
    add("--label_map", metavar="MAP", help="such as 1-2:bad,4-5:good; other rows are dropped and counted")
    add("--threshold", type=typed_as(Share), metavar="T", help="a share of raters is positive from here up")
    add("--missing", choices=get_args(Missing), help="what to do with a row that has no input or label")
    add_reading_flags(parser)
    add("--out", type=Path, default=Path("scan"), help="the folder for the page (default: scan)")
    add("--root_dir", metavar="DIR", help="where features are cached (default: data)")
    add("--json", action="store_true", help="print the findings as JSON")


def print_scan(file: Path, json: bool, **options: Any) -> None:
    """Find the cues that a model leans on and fails without.

    It needs no attribute. It ends with the command that trains against the strongest cue.
    """
    from cdplugin.data.writing import strict_json
    from cdplugin.scans.report import for_a_terminal
    from cdplugin.scans.scan import scan

    found = scan(file, **{name: value for name, value in options.items() if value is not None})
    print(strict_json(found, ensure_ascii=True) if json else for_a_terminal(found))
