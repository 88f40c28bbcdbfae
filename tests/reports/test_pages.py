"""The pages of report, scan and audit, in a browser."""

import shutil
from pathlib import Path

import pytest

from tests import support
from tests.reports.boards import HOSTILE, report

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")]

# Whatever lies beyond the window's edge, or is cut off or scrolled sideways by its own box.
CLIPPED = """() => [...document.querySelectorAll("body *")].filter((element) =>
    element.getBoundingClientRect().right > document.documentElement.clientWidth + 0.5
    || (element.clientWidth && element.scrollWidth > element.clientWidth + 1)
).map((element) => element.outerHTML.slice(0, 80))"""
LOOK = """() => ["body", "h1", "section", "h2", "thead th"].map((selector) => {
    const style = getComputedStyle(document.querySelector(selector));
    return [style.font, style.color, style.backgroundColor, style.borderRadius];
})"""


@pytest.fixture
def open_page():
    """Fails the test if a page logs, raises, opens a dialog or asks for anything."""
    from playwright.sync_api import sync_playwright

    events = []
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)

        def opened(file):
            page, address = browser.new_page(), Path(file).resolve().as_uri()
            for event in ("console", "pageerror", "dialog"):
                page.on(event, lambda message: events.append(message))
            page.on("request", lambda asked: asked.url.startswith(("data:", address)) or events.append(asked.url))
            page.goto(address)
            return page

        yield opened
    assert not events


def test_a_board_sorts_within_each_budget_and_keeps_text_as_text(add_run, open_page):
    for name, score in (("ERM", 0.2), ("JTT", 0.99), ("Reweighted", 0.5), ("FullCDA", 0.9)):
        add_run(name, test=(score, 0.1), requires=[] if name in ("ERM", "JTT") else ["train_attribute"])
    report()
    page = open_page("out/leaderboard.html")
    table = page.locator("table").first
    for expected in (["FullCDA", "Reweighted", "JTT", "ERM"], ["Reweighted", "FullCDA", "ERM", "JTT"]):
        table.get_by_role("button", name="Worst group").first.click()
        assert [text.strip() for text in table.locator("td:first-child").all_inner_texts()] == expected
    assert HOSTILE in page.locator(".text").first.inner_text() and page.locator("script").count() == 1
    assert page.locator("mark").first.inner_text() in ("books", "tools")
    assert page.locator(".plots img").first.evaluate("image => image.naturalWidth") > 0


def test_a_runs_page_draws_its_dial_with_intervals(open_page):
    support.write_csv(support.review_rows(600))
    dial = support.train(f"{support.TABLE} --algorithm PriorCorrectedERM --max_cost 0.02")["dial"]
    assert support.shell("cdplugin report logs") == 0
    page = open_page("logs/leaderboard.html")
    for split in ("validation", "test"):
        assert page.get_by_alt_text(f"The dial on {split}").evaluate("image => image.naturalWidth") > 0
    page.get_by_text("The dial of PriorCorrectedERM (prior=balanced, max_cost=0.02)").click()
    (chosen,) = (point for point in dial["curves"]["test"] if point["t"] == dial["t"])
    cells = page.locator("details tbody tr", has_text="(chosen)").inner_text()
    assert "{:.3f} [{:.3f}, {:.3f}]".format(chosen["acc_wg"], *chosen["intervals"]["acc_wg"]) in cells
    assert page.locator("details tbody tr").count() == 21 and not page.evaluate(CLIPPED)


def test_the_three_pages_share_a_look_and_clip_nothing_at_any_width(add_run, real_run, open_page):
    for name in ("ERM", "PriorCorrectedERM", "a_folder/with_a_very_long_name/and_a_file_in_it.py:SomeMethod"):
        for seed in (0, 1):
            add_run(name, seed, test=(0.5 + seed / 10, 0.1))
    report()
    support.write_csv(support.review_rows())
    audit = f"cdplugin audit reviews.csv --model {real_run} --text body --label rating --attribute topic"
    assert support.shell(f"{audit} --editor gender --min acc_wg=0 --html audit.html") == 0
    planted = [{**row, "body": f"{row['topic']} n{i}"} for i, row in enumerate(support.review_rows(1500))]
    support.write_csv(planted, "planted.csv")
    assert support.shell("cdplugin scan planted.csv --text body --label rating --out scan") == 0
    pages = [open_page(file) for file in ("out/leaderboard.html", "scan/scan.html", "audit.html")]
    for page in pages:
        n_cells = page.locator("td").count()
        for width in (400, 700, 1024, 1280, 1920):
            page.set_viewport_size({"width": width, "height": 900})
            page.evaluate("() => new Promise(requestAnimationFrame)")
            assert page.evaluate(CLIPPED) == [] and page.locator("td:visible").count() == n_cells > 0
    assert pages[0].evaluate(LOOK) == pages[1].evaluate(LOOK) == pages[2].evaluate(LOOK)
    assert "rating = good, topic = books" in pages[2].inner_text("body")


def test_a_scans_page_shows_words_both_ends_of_a_property_and_leaks(tiny_siglip, open_page):
    table = support.write_backdrops(700).drop(columns="place")
    table.loc[9, "file"] = table.file[0]
    table.assign(note="<script>alert(1)</script>").to_csv("backdrops.csv", index=False)
    Path("by_blue.py").write_text("model = lambda xs: ['dog' if x.getpixel((0, 0))[2] > 125 else 'cat' for x in xs]")
    models = f"--model by_blue:model --encoder {tiny_siglip} --prompt_model {tiny_siglip}"
    assert support.shell(f"cdplugin scan backdrops.csv --image file --label pet --split split {models}") == 0
    page = open_page("scan/scan.html")
    text = page.inner_text("body")
    assert "cat: more of blue" in text and "test rows repeats a training row" in text and "<script>alert" in text
    for end in ("The low end", "The high end"):
        images = page.locator(f"h3:has-text('{end}') + .pairs").first.locator("img")
        assert images.evaluate_all("images => images.map(image => image.naturalWidth)") == [8] * 3
    for width in (400, 1280):
        page.set_viewport_size({"width": width, "height": 900})
        page.evaluate("() => new Promise(requestAnimationFrame)")
        assert page.evaluate(CLIPPED) == []
