"""The page of `damro inspect`, in Chromium with the network off."""

import shutil
from dataclasses import replace

import pytest
from PIL import Image

from damro_jax import inspect_attention
from damro_jax.attention_maps.heatmaps import SIDE
from damro_jax.attention_maps.probes import outlier_share, overlap_counts

MARKUP = '</script><img src=x onerror="window.ran=1"><b>{{ 7 * 7 }}</b> &amp; <!--'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PICKED = '[aria-selected="true"]'


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def show(browser, tmp_path):
    """Opens an inspection. Afterwards, the page must have raised nothing and asked for nothing."""
    context, complaints = browser.new_context(offline=True), []

    def opened(inspection):
        inspection.save(path := tmp_path / "report.html")
        page = context.new_page()
        page.on("pageerror", complaints.append)
        page.on("console", complaints.append)
        page.on("request", lambda sent: sent.url == path.as_uri() or complaints.append(sent.url))
        page.goto(path.as_uri())
        return page

    yield opened
    context.close()
    assert not complaints


@pytest.fixture
def found(tiny, photos):
    return inspect_attention(tiny("llava"), photos[0], MARKUP, greedy=True, alpha=2.0, outliers=4, max_new_tokens=8)


def tokens(page, answer):
    return page.locator(".answer").nth(answer).locator("span")


def decoder_map(page):
    return page.evaluate("document.getElementById('decoder').toDataURL()")


def test_markup_stays_text(show, found, monkeypatch):
    answer = found.answers["damro"]
    marked = replace(answer, tokens=[MARKUP, *answer.tokens[1:]])
    monkeypatch.setattr(found.checkpoint, "name", MARKUP)
    monkeypatch.setattr(found.checkpoint.processor.tokenizer, "decode", lambda ids: MARKUP)
    page = show(replace(found, answers=found.answers | {"damro": marked}))
    for selector in ("#prompt", "header .note", ".picked", "#candidates td"):
        assert page.locator(selector).first.text_content() == MARKUP
    assert tokens(page, 1).first.text_content() == MARKUP
    assert page.locator("b, img:not(#picture)").count() == 0
    assert page.evaluate("window.ran") is None


def test_a_click_shows_that_tokens_numbers(show, found):
    page, answer = show(found), found.answers["damro"]
    assert page.locator(".answer").last.text_content() == answer.result.text
    assert tokens(page, 1).evaluate_all("all => all.map(t => t.matches('.changed'))") == answer.changed.tolist()
    tokens(page, 1).nth(5).click()
    shown = [float(text.strip("<%")) for text in page.locator("tr.chosen td.share").all_text_contents()]
    assert shown == pytest.approx([100 * each[5, -1] for each in (answer.full, answer.negative, answer.final)], abs=0.1)
    assert f"Cutoff: {answer.cutoff[5]:.1%}" in page.text_content("#cutoff")
    maps = found.vision_attention.ravel(), answer.attention[5]
    assert f"F = {outlier_share(*maps):.1%}" in page.text_content("#decoder-summary")
    overlaps = [f"{overlap_counts(*maps)[size - 1] / size:.1%}" for size in (1, 3, 10)]
    assert page.locator("#held tr").last.locator("td.share").all_text_contents() == overlaps


def test_the_keyboard_reaches_every_token(show, found):
    page, changed = show(found), found.answers["damro"].changed.argmax()
    page.keyboard.press("Tab")
    for key, place in [
        ("ArrowLeft", "original, token 1 "),
        ("ArrowRight", "original, token 2 "),
        ("ArrowDown", "DAMRO, token 2 "),
        ("End", "DAMRO, token 8 "),
        ("ArrowUp", "original, token 8 "),
        ("n", f"DAMRO, token {changed + 1} "),
    ]:
        before = decoder_map(page), page.text_content("#cutoff")
        page.keyboard.press(key)
        assert page.text_content("#cutoff").startswith(place)
        assert page.locator(PICKED).count() == page.locator(f"{PICKED}:focus").count() == 1
        assert key != "ArrowRight" or decoder_map(page) != before[0]


def test_a_map_saves_as_png(show, found):
    page = show(found)
    tokens(page, 0).nth(2).click()
    with page.expect_download() as download:
        page.click('[data-save="decoder"]')
    assert download.value.suggested_filename == "original-0002.png"
    with Image.open(download.value.path()) as saved:
        assert (saved.format, saved.size) == ("PNG", (SIDE, SIDE))
        assert len(saved.getcolors(SIDE**2)) > 100


def test_instructblip_says_why_it_has_no_decoder_map(show, tiny, photos):
    page = show(inspect_attention(tiny("instructblip"), photos[0], "Describe this image.", max_new_tokens=8))
    assert "32 Q-Former outputs" in page.text_content("#no-patches")
    assert "overlap" not in page.text_content("#held")
    assert page.locator("tr.chosen").count() == 1


def test_it_fits_a_phone(show, found):
    page = show(found)
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
