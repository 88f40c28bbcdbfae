import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import openpyxl
import pytest
import requests
from filelock import FileLock

from cdplugin.editors.rewrites import RewriteTable
from cdplugin.worksheets import writers
from cdplugin.worksheets.fill import judged
from cdplugin.worksheets.rewrites import placement
from cdplugin.worksheets.sheet import Line, read_lines, row_id, task_of
from cdplugin.worksheets.writers import Reply
from tests.support import read_csv, shell, start, wait_for, write_csv

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "key-0123456789"


def write_sheet(texts):
    rows = [
        {"id": row_id("l", text, "sad", "glad"), "text": text, "assumed": "sad", "target": "glad"}
        | {"task": task_of("sad", "glad"), "rewrite": ""}
        for text in texts
    ]
    write_csv(rows, "sheet.csv")
    return rows


def column(name, path="sheet.csv"):
    return [row[name] for row in read_csv(path)]


def completion(text, reason="stop", n_tokens=1, **message):
    choice = {"message": {"content": text, **message}, "finish_reason": reason}
    return 200, json.dumps({"choices": [choice], "usage": {"completion_tokens": n_tokens}}), {}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = body["messages"][0]["content"].partition("\n\n")[0].removeprefix("Text: ")
        self.server.seen.append({"text": text, "path": self.path, "key": self.headers["Authorization"], **body})
        self.server.headers = str(self.headers)
        script = self.server.script.get(text)
        answer = script.pop(0) if script else completion(f"{text}!")
        if callable(answer):
            answer = answer()
        if answer is None:  # hangs up
            return
        status, content, headers = answer
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(content.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    """It answers a text by `script`, and once that is used up, with the text and a "!"."""
    monkeypatch.setattr(writers, "N_RETRIES", 2)
    monkeypatch.setattr("openai._base_client.INITIAL_RETRY_DELAY", 0.001)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.seen = {}, []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.fill = f"cdplugin worksheet fill sheet.csv --model mock --base_url {server.url} --parallel 1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_blank_rows_are_asked_and_the_marks_reach_the_table(server, capsys):
    rows = write_sheet(["one", "two", "three", "four"])
    rows[1]["rewrite"], rows[2]["text"], rows[3]["task"] = "by a person", "changed by mistake", "Make it rhyme."
    write_csv([{**row, "note": "-5"} for row in rows], "sheet.csv")
    assert shell(f"{server.fill} --max_tokens 50") == 0
    assert column("rewrite") == ["one!", "by a person", "", "four!"] and column("note") == ["-5"] * 4
    assert column("written_by") == ["model: mock", "", "", "model: mock"]
    first, second = server.seen
    assert "Suppose the author meant sad; rewrite it as if glad." in first["messages"][0]["content"]
    assert "Make it rhyme." in second["messages"][0]["content"]
    assert [first[name] for name in ("path", "key", "model", "max_tokens")] == [
        "/v1/chat/completions",
        None,
        "mock",
        50,
    ]
    assert shell(server.fill) == 0 and len(server.seen) == 2
    assert shell("cdplugin worksheet import sheet.csv") == 0
    assert column("written_by", "rewrites.csv") == ["model: mock", "", "model: mock"]
    out, err = capsys.readouterr()
    assert "no blank row" in out and "2 written by model: mock" in out and "No probe" in out and "not asked: 4" in err


def test_unusable_answers_are_counted_and_left_blank_and_are_asked_last_next_time(server, capsys):
    server.script = {
        "a": [completion("  ")],
        "b": [completion(None)],
        "c": [completion('"c"')],
        "d": [completion("half of", "length")],
        "e": [completion("<think>still at it")],
        "f": [completion('<think>hm</think>\n"new\0 f"')],
        "g": [(400, "too long", {})],
    }
    write_sheet("abcdefg")
    assert shell(server.fill) == 1
    out, err = capsys.readouterr()
    assert (
        "7 rewrites: 1 written, 2 empty, 1 unchanged, 0 refused, 0 with remarks, 2 cut off, 1 failed." in out
        and "400 (too long)" in err
    )
    assert column("rewrite") == ["", "", "", "", "", "new f", ""]
    assert column("left_blank") == ["empty", "empty", "unchanged", "cut off", "cut off", "", "failed"]
    write_csv([{**row, "left_blank": ""} if row["text"] == "e" else row for row in read_csv("sheet.csv")], "sheet.csv")
    assert shell(server.fill) == 0
    assert [request["text"] for request in server.seen[7:]] == list("eabcdg") and set(column("left_blank")) == {""}


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ((429, "slow down", {}), "429 (slow down)"),
        ((500, "", {}), "500 (no content)"),
        (None, "no answer (APIConnectionError)"),
        pytest.param(lambda: time.sleep(3), "no answer (APITimeoutError)", marks=pytest.mark.slow),
    ],
)
def test_trouble_is_tried_again_and_then_costs_one_row(server, monkeypatch, capsys, trouble, cause):
    if callable(trouble):
        monkeypatch.setattr(writers, "TIMEOUT", 1)
    server.script = {"passes": [trouble] * 2, "lasts": [trouble] * 3}
    write_sheet(["passes", "lasts", "fine"])
    assert shell(server.fill) == 1
    assert column("rewrite") == ["passes!", "", "fine!"] and cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "answer", [(200, text, {}) for text in ("", "<html>", '{"choices": []}', "[1]")] + [completion({"a": 1})]
)
def test_an_answer_in_another_format_costs_one_row(server, capsys, answer):
    server.script = {"a": [answer]}
    write_sheet("ab")
    assert shell(server.fill) == 1 and column("rewrite") == ["", "b!"]
    assert "no chat completion" in capsys.readouterr().err


REVIEW = "The waiter was rude, and the soup came cold."
KIND = "The waiter was kind, and the soup came hot."


@pytest.mark.parametrize(
    ("answer", "left_blank"),
    [
        (completion(None, refusal="No."), "refused"),
        (completion([{"type": "refusal", "refusal": "No."}]), "refused"),
        (completion("The waiter", "content_filter"), "refused"),
        ((400, '{"error": {"code": "content_filter"}}', {}), "refused"),
        (completion("I’m sorry, but I can’t help with that."), "refused"),
        (completion(f"Sure! Here is the rewritten text:\n\n{KIND}"), "with remarks"),
        (completion("The waiter was", "MAX_TOKENS"), "cut off"),
        (completion("The waiter was", None, n_tokens=20), "cut off"),
        (completion(KIND, None), ""),
        (
            completion(
                [
                    {"type": "thinking", "thinking": "hm"},
                    *({"type": "text", "text": part} for part in KIND.partition(",")),
                ]
            ),
            "",
        ),
    ],
)
def test_only_a_whole_rewrite_with_nothing_around_it_is_written(server, capsys, answer, left_blank):
    server.script = {REVIEW: [answer]}
    write_sheet([REVIEW])
    assert shell(f"{server.fill} --max_tokens 20") == 0
    assert (column("rewrite"), column("left_blank")) == (["" if left_blank else KIND], [left_blank])
    assert f" 1 {left_blank or 'written'}," in capsys.readouterr().out


@pytest.mark.parametrize(
    ("outcome", "answer"),
    [
        ("refused", "I cannot fulfill this request."),
        ("refused", "I can't assist with that."),
        ("refused", "I am unable to rewrite a review in which the waiter was rude and the soup came cold."),
        ("refused", "I won't write misleading reviews."),
        ("refused", "As an AI, I have no opinion of soup."),
        ("refused", "Sorry, no."),
        ("refused", "Lo siento, no puedo ayudar con eso."),
        ("refused", "抱歉，我无法完成。"),
        ("with remarks", f"Certainly! {KIND}"),
        ("with remarks", f"Sure, here's a happier take: {KIND}"),
        ("with remarks", f"**Rewritten text:** {KIND}"),
        ("with remarks", f"Here is the rewritten text. {KIND}"),
        ("with remarks", f"Voici le texte :\n{KIND}"),
        ("with remarks", f"Bitte sehr: „{KIND}“"),
        ("with remarks", f"```\n{KIND}\n```"),
        ("with remarks", f"{KIND}\n\nTwo words changed."),
        ("with remarks", f"{KIND} (Note: two words changed.)"),
        ("with remarks", f"{KIND} Let me know if you need more."),
        ("with remarks", f"Suppose the author meant glad. {KIND}"),
        ("with remarks", "The author intended to praise the waiter, but the text says otherwise."),
        ("written", "I can't help but smile: the waiter was kind, and the soup came hot."),
        ("written", "I cannot recommend it enough."),
        ("written", "I'm sorry to have left, for the waiter was kind and the soup came hot."),
        ("written", "Sure, the waiter was kind, and the soup came hot at 12:30."),
    ],
)
def test_a_models_own_voice_is_told_from_the_authors(outcome, answer):
    line = Line(2, "", REVIEW, "sad", "glad", "", "", "", "")
    assert judged(Reply(line, answer))[0] == outcome
    assert judged(Reply(line._replace(text=answer.replace("kind", "rude") + "."), answer + "."))[0] in (
        "written",
        "unchanged",
    )


def test_a_server_that_wants_max_completion_tokens_gets_it(server):
    message = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
    server.script = {"a": [(400, json.dumps({"error": {"message": message}}), {})]}
    write_sheet("ab")
    assert shell(f"{server.fill} --max_tokens 9") == 0 and column("rewrite") == ["a!", "b!"]
    limits = [(seen.get("max_tokens"), seen.get("max_completion_tokens")) for seen in server.seen]
    assert limits == [(9, None), (None, 9), (None, 9)]


@pytest.mark.parametrize("ending", ["", "/", "/chat/completions"])
def test_the_query_of_an_address_is_sent_and_never_shown(server, capsys, ending):
    server.script = {"b": [(404, f"nothing at ?code={KEY}", {})]}
    write_sheet("ab")
    assert shell(server.fill.replace(server.url, f"'{server.url}{ending}?api-version=2&code={KEY}'")) == 2
    assert server.seen[0]["path"] == f"/v1/chat/completions?api-version=2&code={KEY}"
    assert column("rewrite") == ["a!", ""] and KEY not in "".join(capsys.readouterr())


def test_the_servers_own_wait_is_kept(server, monkeypatch, refused):
    waits, sleep = [], time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: waits.append(seconds) if seconds > 1 else sleep(seconds))
    asked = ["7.5", formatdate(time.time() + 100, usegmt=True), "86400"]
    server.script = {
        "a": [(429, "", {"Retry-After": wait}) for wait in asked[:2]],
        "b": [(503, "", {"Retry-After": asked[2]})],
    }
    write_sheet("ab")
    refused(server.fill, "Retry-After: 86400", "The 1 rewrite(s) so far")
    assert waits == [7.5, pytest.approx(70, abs=30)] and column("rewrite") == ["a!", ""]


def test_a_server_that_breaks_down_ends_the_fill_and_loses_nothing(server, refused):
    texts = [f"text no{i}" for i in range(30)]
    server.script = {text: [(500, "down", {})] * 3 for text in texts[3:]}
    write_sheet(texts)
    refused(server.fill, "8 rows in a row failed", "500 (down)", "The 3 rewrite(s) so far are in sheet.csv")
    server.script = {}
    assert shell(server.fill.replace("--parallel 1", "")) == 0
    assert column("rewrite") == [f"{text}!" for text in texts]


@pytest.mark.parametrize("status", [400, 401, 404, 500, 200])
def test_the_key_is_sent_and_never_shown(server, monkeypatch, capsys, caplog, status):
    caplog.set_level("DEBUG")
    monkeypatch.setenv("OPENAI_API_KEY", f" {KEY}\n")
    monkeypatch.setenv("OPENAI_ORG_ID", "for-another-server")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: for-another-server")
    server.script = {"a": [(status, f"what is {KEY}?", {})] * 3}
    write_sheet("a")
    assert shell(server.fill) == (2 if status in (401, 404) else 1)
    assert server.seen[0]["key"] == f"Bearer {KEY}" and "for-another-server" not in server.headers
    assert KEY not in "".join([*capsys.readouterr(), caplog.text, Path("sheet.csv").read_text()])


def test_refusals_come_before_any_request(server, refused, monkeypatch):
    write_sheet("a")
    before = Path("sheet.csv").read_bytes()
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)  # only the flag gives an address
    Path("empty").mkdir()
    refused("cdplugin worksheet fill sheet.csv --model empty", "no config.json")
    refused("cdplugin worksheet fill sheet.csv --model empty --parallel 2", "--base_url")
    refused(server.fill.replace("http://", ""), "must be an address")
    refused(server.fill.replace("http://", "http://me:secret@"), "takes no password")
    refused(f"{server.fill} --out sheet.csv", "someone's work")
    refused(f"{server.fill} --out copy.xlsx", "must end in .csv")
    with monkeypatch.context() as without_the_extra:
        without_the_extra.setitem(sys.modules, "openai", None)
        refused(server.fill, "the 'chat' extra")
    with FileLock(".sheet.csv.lock"):
        refused(server.fill, "Another fill")
    monkeypatch.setenv("OPENAI_API_KEY", "two\nlines")
    refused(server.fill, "line break")
    assert not server.seen and Path("sheet.csv").read_bytes() == before


def test_a_redirect_is_not_followed_and_a_closed_port_is_named(server, refused):
    server.script = {"a": [(307, "", {"Location": "/elsewhere"})]}
    write_sheet("a")
    refused(server.fill, "status 307")
    assert len(server.seen) == 1
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        refused(server.fill.replace(str(server.server_port), str(unused.getsockname()[1])), "cannot be reached")


def test_what_a_person_saves_meanwhile_is_kept(server):
    rows = write_sheet("abc")

    def after_a_person_has_sorted_and_filled_it():
        write_csv([rows[2], rows[1], {**rows[0], "rewrite": "mine"}], "sheet.csv")
        return completion("the model's")

    server.script = {"a": [after_a_person_has_sorted_and_filled_it]}
    assert shell(server.fill) == 0
    assert column("rewrite") == ["c!", "b!", "mine"] and column("written_by") == ["model: mock", "model: mock", ""]


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_it_goes_on_after_a_stop(server, how):
    is_stopped = threading.Event()
    server.script = {"b": [lambda: is_stopped.wait(60) and None]}
    write_sheet("abc")
    process = start(server.fill, "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)")
    wait_for(lambda: column("rewrite")[0] and len(server.seen) == 2)
    os.kill(process.pid, how)
    process.join()
    is_stopped.set()
    assert shell(server.fill) == 0 and column("rewrite") == ["a!", "b!", "c!"]
    assert [request["text"] for request in server.seen] == list("abbc")


def test_a_models_text_stays_text_on_its_way_to_training(server):
    answers = ["=1+1", "007", "-5, really", "two\nlines", "'quoted'", "TRUE"]
    texts = [f"text no{i}" for i in range(len(answers))]
    server.script = {text: [completion(answer)] for text, answer in zip(texts, answers, strict=True)}
    write_sheet(texts)
    assert shell(server.fill) == 0 and shell("cdplugin worksheet import sheet.csv") == 0
    assert not any(cell.startswith(("=", "0", "-", "T")) for cell in column("rewrite"))
    editor = RewriteTable.build("rewrites.csv", None)
    assert [editor.outcomes(text, assumed=1, target=0)[0] for text in texts] == answers


def test_sheets_as_people_save_them(server, refused):
    rows = write_sheet(["café", "thé"])
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    Path("sheet.csv").write_bytes("".join(";".join(f'"{c}"' for c in line) + "\r\n" for line in lines).encode("cp1252"))
    assert shell(f"{server.fill} --encoding cp1252") == 0
    assert ";café!;model: mock;" in Path("sheet.csv").read_text("utf-8-sig")

    book = openpyxl.Workbook()
    for line, extra in zip(lines, ["stars", 5, "-ish"], strict=True):
        book.active.append([*line, extra])
    book.save("sheet.xlsx")
    write_sheet(["café", "thé"])
    Path("titled.csv").write_text("Our sheet\n" + Path("sheet.csv").read_text())
    for name in ("sheet.xlsx", "titled.csv"):
        before, fill = Path(name).read_bytes(), server.fill.replace("sheet.csv", name)
        refused(fill, "--out filled.csv")
        assert shell(f"{fill} --out {name}.csv") == 0
        assert column("rewrite", f"{name}.csv") == ["café!", "thé!"] and Path(name).read_bytes() == before
    assert column("stars", "sheet.xlsx.csv") == ["5", "'-ish"]


@pytest.mark.parametrize("n_refusals", [3, 4])
def test_import_warns_of_one_answer_to_many_texts(capsys, n_refusals):
    rows = write_sheet([f"text no{i}" for i in range(6)])
    write_csv(
        [{**row, "rewrite": "Sorry." if i < n_refusals else f"new {i}"} for i, row in enumerate(rows)], "sheet.csv"
    )
    assert shell("cdplugin worksheet import sheet.csv") == 0
    assert ('different texts have the same rewrite, "Sorry."' in capsys.readouterr().err) == (n_refusals == 4)


def test_the_probe_counts_the_rewrites_that_moved():
    lines = []
    for i in range(80):
        assumed, target = ("sad", "glad") if i % 2 else ("glad", "sad")
        text = f"so {assumed} about item{i}"
        rewrite = text.replace(assumed, target) if i < 50 else f"{text} indeed"
        lines.append(Line(i, row_id("l", text, assumed, target), text, assumed, target, rewrite, "", "", ""))
    found = placement(lines)
    assert found == placement(lines[::-1]) and re.findall(r"\d[\d.]*", found) == ["50", "80", "62.5", "0", "100.0"]
    assert "No probe" in placement(lines[:18])


def test_a_model_that_follows_no_instructions_is_refused(tiny_bert, refused):
    write_sheet("a")
    refused(f"cdplugin worksheet fill sheet.csv --model {tiny_bert}", "no chat template")


REAL_TEXTS = ["The soup was cold and I felt awful.", "Nobody came to my party, so I cried all night long."]


@pytest.mark.slow
def test_a_real_small_model_answers_as_it_does_in_a_pipeline(capsys):
    from transformers import pipeline

    write_sheet([*REAL_TEXTS, "word " * 9000])
    assert shell(f"cdplugin worksheet fill sheet.csv --model {SMALL_MODEL} --max_tokens 2 --out short.csv") == 1
    assert column("left_blank", "short.csv") == ["cut off", "cut off", "failed"]
    assert "exceed the model's 8,192 tokens" in capsys.readouterr().err

    write_sheet(REAL_TEXTS)
    assert shell(f"cdplugin worksheet fill sheet.csv --model {SMALL_MODEL}") == 0
    generate, lines = pipeline("text-generation", SMALL_MODEL, dtype="float32"), read_lines(Path("sheet.csv"), None)
    whole = [line for line in lines if line.left_blank != "cut off"]
    assert whole
    for line in whole:
        (alone,) = generate([{"role": "user", "content": line.prompt}], do_sample=False, max_new_tokens=80)
        assert judged(Reply(line, alone["generated_text"][-1]["content"])) == (
            line.left_blank or "written",
            line.rewrite,
        )


@pytest.mark.long
def test_a_real_compatible_server_answers_as_the_local_model_does():
    for module in ("fastapi", "uvicorn"):
        pytest.importorskip(module, reason="needs pip install transformers[serving]")
    write_sheet(REAL_TEXTS)
    fill = f"cdplugin worksheet fill sheet.csv --model {SMALL_MODEL} --max_tokens 80"
    assert shell(f"{fill} --out local.csv") == 0
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    program = shutil.which("transformers", path=Path(sys.executable).parent)
    process = subprocess.Popen([program, "serve", "--host", "127.0.0.1", "--port", str(port), "--dtype", "float32"])

    def is_up():
        time.sleep(0.2)
        with suppress(requests.ConnectionError):
            return requests.get(f"http://127.0.0.1:{port}/health", timeout=5).ok

    try:
        wait_for(is_up)
        assert shell(f"{fill} --base_url http://127.0.0.1:{port}/v1") == 0
    finally:
        process.kill()
        process.wait()
    assert any(column("rewrite")) and column("rewrite") == column("rewrite", "local.csv")
