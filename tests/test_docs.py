"""The manual's Python examples run as they are written, and its methods compute what it says, by PyTorch's count."""

import argparse
import re
from contextlib import ExitStack, chdir
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from convert.reference import contrast
from damro_jax.cli import COMMANDS
from damro_jax.cli.options import METHOD_NAMES
from damro_jax.methods import METHODS, Method, make_decoding
from damro_jax.tasks.registry import BENCHMARKS
from tests.support import pope_rows, write_rows

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PROMPT, TOKENS, ALPHA = "What colour is the car?", 8, 1.5
VECTOR = np.random.default_rng(0).standard_normal(64).astype(np.float32)
OUTPUT_HOOKS = {"block_output": "", "attention_output": "self_attn", "mlp_output": "mlp"}


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def run_page(tiny, photos, tmp_path_factory):
    """Runs a page's examples in order, in a folder with the files that they name. Gives the names that they bind."""
    model = tiny("llava")

    def run(page):
        with chdir(tmp_path_factory.mktemp("page")), pytest.MonkeyPatch.context() as patch:
            Path("kitchen.jpg").write_bytes(photos[0].read_bytes())
            Path("street.jpg").write_bytes(photos[1].read_bytes())
            write_rows(Path("random.jsonl"), pope_rows(["kitchen.jpg"]))
            patch.setattr("damro_jax.model.load", lambda *_, **__: model)
            scope = {"model": model, "__name__": __name__}
            for code in examples(page):
                exec(code, scope)
        return SimpleNamespace(**scope)

    return run


def test_setting_fields(run_page, tiny, photos):
    page = run_page("methods.md")
    asked = {"method": "pai", "max_new_tokens": 8}
    assert page.result == tiny("llava").generate(photos[0], "Describe this image.", set="pai.alpha=0.5", **asked)
    assert page.result != tiny("llava").generate(photos[0], "Describe this image.", **asked)
    assert list(page.table.scores) == ["dola_beta=0.1", "dola_beta=0.5"]


def test_the_python_page(run_page, reference, photos):
    page, oracle = run_page("python.md"), reference("llava")
    assert [page.answers[request, 1].token_ids for request in range(3)] == [each.token_ids for each in page.results]
    assert (page.partial.token_ids, page.partial.stop_reason) == (page.captions[0].token_ids, "length")
    assert [each.token_ids for each in page.alike] == [page.results[0].token_ids] * 4
    assert page.reply.outlier_indices == page.result.outlier_indices
    assert page.reply.token_ids != page.results[0].token_ids

    seen, prompt, tokens = oracle.encode(photos[0]), "Is there a dog?", page.result.token_ids
    branches = oracle.whole(seen, prompt), oracle.picked(seen, prompt, seen.outliers(10))
    for score, word in ((page.yes, "Yes"), (page.no, "No")):
        assert score.token_ids == oracle.tokenizer.encode(word, add_special_tokens=False)
        final = contrast(2, 0)(*(oracle.logits(each, score.token_ids[:-1]) for each in branches), 1).log_softmax(-1)
        assert score.logprob == pytest.approx(float(final[:, score.token_ids].trace()), abs=1e-3)
    assert page.again.is_greedy
    assert page.again.logprobs == pytest.approx(page.result.logprobs, abs=1e-3)

    full, negative = (oracle.logits(branch, tokens[:-1]) for branch in branches)
    np.testing.assert_allclose(page.logits.full, full, atol=1e-3)
    np.testing.assert_allclose(page.logits.negative, negative, atol=1e-3)
    np.testing.assert_allclose(page.logits.final, contrast(2, 0.1)(full, negative, 1).log_softmax(-1), atol=1e-3)
    np.testing.assert_allclose(page.plain[0, -1], full[0], atol=1e-3)

    def first_logprob(pixels):
        return oracle.logits(oracle.whole(oracle.encode(photos[0], lambda _: pixels), prompt))[0].log_softmax(-1)[
            tokens[0]
        ]

    pixels = seen.tiles.pixels
    np.testing.assert_allclose(page.curve, [first_logprob(share * pixels) for share in (0, 0.5, 1)], atol=1e-3)
    gradient = torch.func.grad(first_logprob)(pixels).permute(0, 2, 3, 1)
    np.testing.assert_allclose(page.gradient[0], gradient, atol=1e-3 * float(gradient.abs().max()))


@pytest.fixture(scope="module")
def own(run_page):
    return run_page("own-methods.md")


def steering_with(hook, own):
    """The page says that the hook may be renamed."""
    (code,) = (code for code in examples("own-methods.md") if "class Steering" in code)
    exec(code.replace("block_output", hook), scope := dict(vars(own)))
    return scope["Steering"](VECTOR)


@pytest.fixture(scope="module")
def answers(own, tiny, photos):
    """Of every method on the page, from one pass. With no cutoff, each log-probability depends on every branch."""
    kinds = (each for each in vars(own).values() if isinstance(each, type) and issubclass(each, Method))
    methods = {kind.name: kind() for kind in kinds if kind.__module__ == __name__ and kind.name != "steering"}
    methods |= {hook: steering_with(hook, own) for hook in OUTPUT_HOOKS} | {"original": "original"}
    settings = {"alpha": ALPHA, "beta": 0, "strength": 2, "greedy": True, "max_new_tokens": TOKENS}
    decodings = [make_decoding(method, **settings) for method in methods.values()]
    return {list(methods)[way]: result for _, way, result in tiny("llava").run([(photos[0], PROMPT)], decodings)}


class PlainPasses:
    """Each example's scores along given tokens, as [tokens, vocabulary], from uncached passes in PyTorch."""

    def __init__(self, oracle, photo, tokens):
        self.oracle, self.tokens, self.seen = oracle, tokens, oracle.encode(photo)
        self.grey = oracle.encode(photo, lambda pixels: pixels.mean(1, keepdim=True).expand_as(pixels))
        self.whole = oracle.whole(self.seen, PROMPT)
        self.full = self.logits(self.whole)

    def logits(self, branch):
        return self.oracle.logits(branch, self.tokens[:-1])

    def against(self, negative):
        return contrast(ALPHA, 0)(self.full, negative, 1)

    def hiding(self, keys_by_layer):
        """From the prompt's last token on."""
        with ExitStack() as hooks:
            for layer, keys in keys_by_layer.items():

                def hide(module, arguments, keywords, keys=keys):
                    mask = keywords["attention_mask"].clone()
                    mask[..., -len(self.tokens) :, keys] = -torch.inf
                    return arguments, keywords | {"attention_mask": mask}

                hooks.enter_context(self.oracle.decoder.layers[layer].register_forward_pre_hook(hide, with_kwargs=True))
            return self.logits(self.whole)

    def pushed(self, part):
        def push(module, arguments, output):
            vector = torch.from_numpy(VECTOR)
            return (output[0] + vector, *output[1:]) if isinstance(output, tuple) else output + vector

        with self.oracle.decoder.layers[0].get_submodule(part).register_forward_hook(push):
            return self.logits(self.whole)

    def scores(self, name):
        return self.pushed(OUTPUT_HOOKS[name]) if name in OUTPUT_HOOKS else getattr(self, name.replace("-", "_"))()

    def original(self):
        return self.full

    def colour_contrast(self):
        return contrast(2, 0.1)(self.full, self.logits(self.oracle.whole(self.grey, PROMPT)), 1)

    def overlooked(self):
        least = self.seen.saliency.argsort()[:10].tolist()
        return self.against(self.logits(self.oracle.picked(self.seen, PROMPT, least)))

    def guess_contrast(self):
        return self.against(self.logits(self.oracle.whole(self.seen, f"{PROMPT}\nGuess if you cannot tell.")))

    def look_away(self):
        return self.against(self.hiding({1: self.whole.image}))

    def favourite(self):
        favourites = {layer: self.oracle.attention(self.whole, [0], layer).argmax() for layer in range(2)}
        return self.against(self.hiding({layer: self.whole.image.start + key for layer, key in favourites.items()}))

    def middle(self):
        states = self.oracle.forward(self.whole, self.tokens[:-1], output_hidden_states=True).hidden_states[1]
        return self.against(self.oracle.head(self.oracle.decoder.norm(states[0, -len(self.tokens) :])))

    def committee(self):
        outliers = self.oracle.picked(self.seen, PROMPT, self.seen.outliers(10))
        branches = self.oracle.blind(PROMPT), outliers, self.oracle.whole(self.grey, PROMPT)
        return self.against(torch.stack(list(map(self.logits, branches))).mean(0))

    def no_repeats(self):
        scores = self.full.clone()
        for step in range(len(scores)):
            scores[step, self.tokens[max(step - 4, 0) : step]] = -torch.inf
        return scores


def test_every_example_method_equals_plain_passes(own, answers, reference, photos):
    assert len(own.result.token_ids) == 8
    for name, result in answers.items():
        expected = PlainPasses(reference("llava"), photos[0], result.token_ids).scores(name).log_softmax(-1).max(-1)
        assert result.token_ids == expected.indices.tolist(), name
        assert result.logprobs == pytest.approx(expected.values.tolist(), abs=1e-3), name
        assert name == "original" or result.logprobs != pytest.approx(answers["original"].logprobs, abs=2e-3), name


def test_an_example_method_runs_from_its_file_with_an_array(answers, damro, folder, photos, tmp_path):
    (tmp_path / "mine.py").write_text("\n".join(code for code in examples("own-methods.md") if "model." not in code))
    np.save(tmp_path / "vector.npy", VECTOR)
    model = ["--model", folder("llava"), "--dtype", "float32", "--mesh", "1x1"]
    method = ["--method", f"{tmp_path}/mine.py:Steering", "--set", f"steering.vector={tmp_path}/vector.npy"]
    request = ["--image", photos[0], "--prompt", PROMPT, "--greedy", "--max-new-tokens", TOKENS, "--json"]
    assert damro("generate", *model, *method, *request)["token_ids"] == answers["block_output"].token_ids


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_has_help(command, damro, monkeypatch):
    declared = []
    add = argparse._ActionsContainer._add_action
    monkeypatch.setattr(argparse._ActionsContainer, "_add_action", lambda *pair: declared.append(pair[1]) or add(*pair))
    tasks = [[each.task.name] for each in BENCHMARKS] if command in ("evaluate", "score") else []
    for task in [[], *tasks]:
        with pytest.raises(SystemExit):
            damro(command, *task, "--help")
    assert len(declared) > 1
    assert [action.dest for action in declared if not action.help] == []


def test_the_commands_offer_every_method():
    assert set(METHOD_NAMES) == set(METHODS)
