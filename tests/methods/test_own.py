"""A user's own method: from a file, with settings of its own, and with mistakes."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from damro_jax import DamroError
from damro_jax.checkpoint import open_checkpoint
from damro_jax.methods import EarlyLogits, Method, NoImage, WholeImage, make_decoding
from damro_jax.methods.assignments import assign, only_decoding
from damro_jax.methods.catalog import find_method
from tests.engine.test_sharing import answers, compiles

PROMPT = "Is there a dog in the image?"
MINE = """\
from dataclasses import dataclass
from damro_jax.methods import Contrastive, NoImage

@dataclass(frozen=True)
class Blind(Contrastive):
    alpha: float = 1.0

    def negative(self):
        return NoImage()
"""


@dataclass(frozen=True)
class Pushed(WholeImage):
    vector: Any
    edits: str

    def attention_output(self, output, site):
        return output * jnp.where(site.image_token >= 0, 0.5, 1.5)

    def block_output(self, state, site):
        return state + (site.layer == 0) * self.vector


@dataclass(frozen=True)
class Push(Method):
    vector: Any = None
    edits: str = "all"

    def full(self):
        return Pushed(self.vector, self.edits)


def pushed_logits(oracle, whole, tokens, vector, edits):
    edited = torch.arange(len(whole.embeddings) + len(tokens))[:, None]
    edited = edited >= {"all": 0, "last": len(whole.embeddings) - 1, "new": len(whole.embeddings)}[edits]
    gain = torch.full(edited.shape, 1.5)
    gain[whole.image] = 0.5
    hooks = [
        layer.self_attn.o_proj.register_forward_hook(lambda module, args, out: torch.where(edited, gain * out, out))
        for layer in oracle.decoder.layers
    ]
    hooks.append(oracle.decoder.layers[0].register_forward_hook(lambda module, args, out: out + edited * vector))
    try:
        return oracle.logits(whole, tokens)
    finally:
        for hook in hooks:
            hook.remove()


def test_branches_with_equal_tokens_and_other_edits_stay_apart(tiny, reference, photos, caplog):
    model, oracle = tiny("llava"), reference("llava")
    vectors = np.random.default_rng(0).standard_normal((4, 64), np.float32)
    whole = oracle.whole(oracle.encode(photos[0]), PROMPT)

    def check(own):
        methods = [Push(vector, edits) for vector in own for edits in ("all", "last", "new")]
        decodings = [make_decoding(method, greedy=True, max_new_tokens=4) for method in ("original", *methods)]
        (_, plain), *pushed = sorted(answers(model, [(photos[0], PROMPT)], decodings).items())
        assert plain.token_ids == oracle.generate(whole, max_new_tokens=4).token_ids
        for method, (_, result) in zip(methods, pushed, strict=True):
            logits = pushed_logits(oracle, whole, result.token_ids[:-1], torch.tensor(method.vector), method.edits)
            assert result.token_ids == logits.argmax(-1).tolist()
            np.testing.assert_allclose(result.logprobs, logits.log_softmax(-1).max(-1).values, atol=1e-3)

    check(vectors[:2])
    with compiles(caplog) as compiled:
        check(vectors[2:])
    # A method's own code is lowered, and never compiled, to tell whether it has changed.
    assert not [name for name in compiled if "<lambda>" not in name]


def test_a_method_from_a_file_in_a_grid_of_its_own(damro, pope_argv, finished, tmp_path):
    (tmp_path / "mine.py").write_bytes(("\ufeff" + MINE).replace("\n", "\r\n").encode())
    argv = [*pope_argv, "--out", tmp_path / "run", "--method", "damro", f"{tmp_path / 'mine.py'}:Blind"]
    damro("evaluate", *argv, "--set", "blind.alpha=0.5", "--set", "Blind.alpha=3")
    files = {path.parent.name: path for path in tmp_path.rglob("random.jsonl")}
    assert files.pop("damro").read_bytes() == (finished.folder / "answers/damro/random.jsonl").read_bytes()
    assert len({path.read_bytes() for path in files.values()}) == 2
    assert all(name.lower().startswith("blind") for name in files)


def test_a_method_from_a_module(tmp_path, monkeypatch):
    (tmp_path / "my_methods.py").write_text(MINE)
    monkeypatch.syspath_prepend(tmp_path)
    assert find_method("my_methods:Blind").negative() == NoImage()
    with pytest.raises(DamroError, match="no Method named 'Deaf'; it has Blind"):
        find_method("my_methods:Deaf")


def test_values_are_read_as_typed(tmp_path):
    np.save(tmp_path / "v.npy", np.arange(3.0))
    typed = ["PAI.guidance=False", "pai.first-layer=3", "dola.layers=2,4", "dola.layers=high"]
    methods = {name: find_method(name) for name in ("pai", "dola")}
    assert assign(typed, methods) == {
        "pai": {"guidance": [False], "first_layer": [3]},
        "dola": {"layers": [(2, 4), "high"]},
    }
    assert only_decoding(Push(), {"set": f"push.vector={tmp_path / 'v.npy'}"}).method.vector.tolist() == [0, 1, 2]


def test_an_array_with_code_in_it_is_not_loaded(tmp_path):
    np.save(tmp_path / "v.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(DamroError, match="not an array of numbers"):
        only_decoding(Push(), {"set": f"push.vector={tmp_path / 'v.npy'}"})


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("pai.alpha", "takes METHOD.FIELD=VALUE"),
        ("vcd.alpha=1", "METHOD is one of pai"),
        ("pai.alfa=1", "pai has no field 'alfa'"),
        ("pai.alpha=much", "method pai: --alpha must be a number"),
        (["pai.alpha=1", "pai.alpha=2"], "`damro evaluate` runs a grid"),
    ],
)
def test_a_bad_assignment_is_named(typed, message):
    with pytest.raises(DamroError, match=message):
        only_decoding("pai", {"set": typed})


def method_with(**parts):
    return dataclass(frozen=True)(type("Mine", (Method,), {"name": "mine", **parts}))()


def view_with(**parts):
    view = dataclass(frozen=True)(type("Odd", (WholeImage,), parts))()
    return method_with(full=lambda self: view)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (method_with(negative=lambda self: NoImage), "an instance of WholeImage"),
        (method_with(negative=lambda self: EarlyLogits(9)), "layer of EarlyLogits must be a whole number from 0 to 2"),
        (method_with(combine=lambda self, full, negative, step: full[:3]), r"combine.*\(3,\)"),
        (method_with(combine=lambda self, full, negative, step: full if step > 1 else negative), "jnp.where"),
        (method_with(combine=lambda self, full, negative, step: full * self.gain), "AttributeError.*gain"),
        (view_with(mlp_output=lambda self, output, site: output.sum()), "mlp_output"),
        (view_with(edits="some"), "Odd.edits must be one of all, last, new"),
        (view_with(reads=lambda self: [NoImage()]), "needs `reads`, `prepare` and a hook together"),
        (view_with(rewrite=lambda self, messages: None), "what Odd.rewrite returned"),
    ],
)
def test_a_mistake_is_named_in_one_line_before_the_weights(method, message, folder, photos):
    with pytest.raises(DamroError, match=f"^method mine: .*{message}") as caught:
        open_checkpoint(folder("llava")).check([(photos[0], PROMPT)], [make_decoding(method)])
    assert "\n" not in str(caught.value)
