"""The page of `damro inspect`, in Chromium with the network off."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from damro_jax import inspect_attention
from damro_jax.attention_maps.heatmaps import BAR, SIDE, palette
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
    page.keyboard.press("ArrowUp")
    assert page.text_content("#cutoff").startswith(f"original, token {changed + 1} ")
    page.keyboard.press("Home")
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


def saved(page, press):
    with page.expect_download() as download:
        press()
    with Image.open(download.value.path(), formats=["PNG"]) as picture:
        return download.value.suggested_filename, np.asarray(picture.convert("RGB")).astype(int)


def test_tabbing_to_save_keeps_the_pick_and_the_map_has_its_number_and_colour_bar(show, found):
    page = show(found)
    tokens(page, 0).nth(2).click()
    while not page.locator('[data-save="decoder"]:focus').count():
        page.keyboard.press("Tab")
        assert page.text_content("#cutoff").startswith("original, token 3 ")
    name, pixels = saved(page, lambda: page.keyboard.press("Enter"))
    assert name == "original-0003.png" and pixels.shape == (SIDE + BAR, SIDE, 3)
    assert len(np.unique(pixels[:SIDE].reshape(-1, 3), axis=0)) > 100
    assert pixels[SIDE + 20, [12, SIDE - 13]].tolist() == palette()[[0, -1], :3].tolist()


def test_the_page_explains_its_columns_and_names_the_plain_models_choice(show, found):
    page = show(found)
    assert page.locator("#terms dt:visible").all_text_contents() == ["full", "negative", "final"]
    favourite, chosen = (page.locator(row).first.text_content().strip() for row in ("#candidates td", "tr.chosen td"))
    assert favourite != chosen
    assert (
        page.text_content("#choice")
        == f"The plain model preferred \u201c{favourite}\u201d here; DAMRO put \u201c{chosen}\u201d ahead."
    )
    tokens(page, 0).first.click()
    assert page.locator("#terms dt:visible").all_text_contents() == ["full", "final"]
    assert page.text_content("#choice").endswith("and it was chosen.")


def test_a_grid_of_24_by_24(show, found):
    """LLaVA-1.5's. Each map has one peak, which must be painted on its row and column."""
    maps = np.full((8, 24, 24), 1e-4)
    maps[:, 20, 5] = 0.3
    answers = {name: replace(answer, attention=maps.reshape(8, -1)) for name, answer in found.answers.items()}
    page = show(replace(found, answers=answers, vision_attention=maps[0].T / maps[0].sum(), outlier_indices=[575, 0]))
    cell = SIDE // 24
    for panel, peak in {"decoder": (20, 5), "vision": (5, 20)}.items():
        _, pixels = saved(page, page.locator(f'[data-save="{panel}"]').click)
        centres = pixels[cell // 2 : SIDE : cell, cell // 2 :: cell].sum(-1)
        assert np.unravel_index(centres.argmax(), (24, 24)) == peak
        assert pixels[SIDE - 2, SIDE - cell // 2].tolist() == [0x22, 0xE0, 0xFF]
    assert "2 of 576" in page.text_content("#vision-summary")


def test_instructblip_says_why_it_has_no_decoder_map(show, tiny, photos):
    found = inspect_attention(tiny("instructblip"), photos[0], "Describe this image.", max_new_tokens=8)
    page = show(found)
    tokens(page, 1).first.click()
    _, pixels = saved(page, page.locator('[data-save="decoder"]').click)
    heights = (pixels[:SIDE, SIDE // 64 :: SIDE // 32] == (0x20, 0x59, 0xD0)).all(-1).sum(0)
    attention = found.answers["damro"].attention[0]
    assert heights == pytest.approx(0.95 * SIDE * attention / attention.max(), abs=2)
    assert "32 Q-Former outputs" in page.text_content("#no-patches")
    assert "overlap" not in page.text_content("#held")
    assert page.locator("tr.chosen").count() == 1


def test_it_fits_a_phone(show, found):
    page = show(found)
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
