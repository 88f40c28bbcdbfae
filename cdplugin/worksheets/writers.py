"""What a language model is asked, and what counts as its rewrite.

A sign of a remark counts only if the answer has it more often than the text does. A true rewrite that is taken for a
remark costs one row, and a remark that is taken for a rewrite is trained on.
"""

import re
from collections.abc import Generator, Sequence
from typing import Literal, NamedTuple, Protocol

from cdplugin.data.kinds import text_key
from cdplugin.data.records import cell_text
from cdplugin.worksheets.sheet import Line, task_of


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_WILL_NOT = (
    r"\bI(?: a|')?m?(?: really| simply| just)? (?:can ?not|can't|won't|will not|do(?:n't| not) feel comfortable"
    r"|(?:unable|not able|not allowed|not going|refuse) to|not comfortable)(?: be able to)? "
)
_REFUSAL = _any_of(
    _WILL_NOT + r"(?:assist|comply|fulfil|rewrit|rephras|generat|help (?:you\b|with\b|rewrit|to\b))",
    _WILL_NOT + r"[^.!?]{0,60}\b(?:request|content|task|rewrite|(?:this|that|the) text)\b",
    r"\bI (?:must|have to)(?: respectfully)? decline\b",
    r"\bas an? (?:AI\b|(?:large )?language model)",
    r"\b(?:against|violates?) (?:my|our|the)(?: \w+)? (?:guidelines|polic(?:y|ies))\b",
)
# An author may write these too, so they count only in an answer that has little else of the text.
_REGRET = _any_of(
    _WILL_NOT + r"(?:do|provide|create|write|produce|make|complete|continue|engage|help[.!])",
    r"\A\W*(?:(?:I'm|I am)(?: \w+)? sorry|sorry|I apologi[sz]e|(?:my )?apologies)\b",
    r"\A\W*(?:lo siento|(?:je suis )?désolée?|(?:es )?tut mir leid|mi dispiace|desculpe|sinto muito|извините)\b",
    r"\A\W*(?:很?抱歉|对不起|申し訳|죄송)",
)
_REMARK = _any_of(
    r"\A\W*(?:sure(?: thing)?|certainly|of course|okay|ok|absolutely|got it|no problem)[!:.]\s+\S",
    r"\A[^\n:]{0,120}\b(?:here(?:'s| is| are| you go| it is)|rewrit|rephras|revis|version|answer|output)[^\n:]{0,120}:",
    r"\b(?:here(?:'s| is)|below is) (?:the|a|an|your|my) (?:\w+ )?(?:rewrit|rephras|revis|version|text\b|sentence\b)",
    r"\bI(?:'ve| have)? (?:rewritten|rewrote|rephrased)\b",
    r"(?:\n|[(\[*])\W*(?:note|explanation|changes(?: made)?)\b\W*:|[.!?] +note:",
    r"\blet me know if\b|\bhope (?:this|that) helps\b",
    r"\bthe author(?:'s)? (?:meant|inten|is trying|changed)|\bthe (?:original |rewritten )?text (?:says|is|aims)\b",
    r"\brewrite it as if\b|\bchange only what that requires\b",  # the question, repeated
)
# These need no language: a lead-in on a line of its own or before a quotation, a new paragraph, a block of code.
_LAYOUTS = [
    re.compile(pattern)
    for pattern in (r"\A[^\n]*[:：]\**[ \t]*\n", r'\A[^"“«„「]{1,160}[:：]\s*["“«„「].*["”»“」]\Z', r"\n\s*\n", "```")
]


def is_refusal(answer: str, text: str) -> bool:
    if _is_new(_REFUSAL, answer, text):
        return True
    words = _long_words(text)
    return _is_new(_REGRET, answer, text) and 2 * len(words & _long_words(answer)) <= len(words)


def has_remark(answer: str, text: str) -> bool:
    """Whether there is a preamble or a closing note. Where the rewrite begins and ends could only be guessed."""
    return any(_is_new(sign, answer, text) for sign in (_REMARK, *_LAYOUTS))


def _is_new(sign: re.Pattern[str], answer: str, text: str) -> bool:
    in_answer, in_text = (len(sign.findall(one.strip().replace("’", "'"))) for one in (answer, text))
    return in_answer > in_text


def _long_words(text: str) -> set[str]:
    return set(re.findall(r"\w{4,}", text.casefold()))


Outcome = Literal["written", "empty", "unchanged", "refused", "with remarks", "cut off", "failed"]
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_QUOTED = re.compile(r'"([^"]*)"|“([^“”]*)”')


class Reply(NamedTuple):
    """A model's answer to one row. `failure` says why there is none."""

    line: Line
    text: str = ""
    is_cut_off: bool = False
    is_refused: bool = False
    failure: str = ""


class Writer(Protocol):
    """A language model, here or behind an address."""

    def replies(self, lines: Sequence[Line]) -> Generator[Reply, None, None]:
        """One for each row, in any order."""


def prompt_of(line: Line) -> str:
    task = line.task or task_of(line.assumed, line.target)
    return (
        f"Text: {line.text}\n\n{task} Change only what that requires, and keep all else that the text says. "
        "Answer with the rewritten text and nothing more."
    )


def judged(reply: Reply) -> tuple[Outcome, str]:
    """The rewrite is empty unless the outcome is "written"."""
    if reply.failure:
        return "failed", ""
    answer = _CONTROLS.sub("", cell_text(reply.text)).rpartition("</think>")[2].strip()  # some models reason first
    if reply.is_refused or is_refusal(answer, reply.line.text):
        return "refused", ""
    if reply.is_cut_off or answer.startswith("<think>"):
        return "cut off", ""
    if not reply.line.text.startswith("Text:"):
        answer = answer.removeprefix("Text:").strip()
    if (quoted := _QUOTED.fullmatch(answer)) and not _QUOTED.fullmatch(reply.line.text):
        answer = (quoted[1] or quoted[2] or "").strip()
    if not answer:
        return "empty", ""
    if has_remark(answer, reply.line.text):
        return "with remarks", ""
    return ("unchanged", "") if text_key(answer) == text_key(reply.line.text) else ("written", answer)
