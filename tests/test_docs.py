import re
from pathlib import Path

import pytest

from damro_jax.cli.options import METHOD_NAMES
from damro_jax.methods import METHODS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_example_method_runs_and_matches_two_plain_passes(tiny, reference, photos):
    from convert.reference import contrast

    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/methods.md").read_text(), re.DOTALL)
    model, oracle, prompt = tiny("llava"), reference("llava"), "What colour is the car?"
    scope = {"model": model, "picture": photos[0], "__name__": __name__}
    exec(code, scope)
    assert len(scope["result"].token_ids) == 8

    greedy = model.generate(photos[0], prompt, method=scope["ColourContrast"](2), greedy=True, max_new_tokens=5)
    grey = oracle.encode(photos[0], lambda pixels: pixels.mean(1, keepdim=True).expand_as(pixels))
    expected = oracle.generate(
        oracle.whole(oracle.encode(photos[0]), prompt), oracle.whole(grey, prompt), contrast(2, 0.1), 5
    )
    assert greedy.token_ids == expected.token_ids
    assert greedy.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_commands_offer_every_method():
    assert set(METHOD_NAMES) == set(METHODS)
