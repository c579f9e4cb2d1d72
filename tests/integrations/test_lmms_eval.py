"""The lmms-eval adapter, over a stand-in for the few classes that it takes from there.

`python -m benchmarks.lmms` runs the real lmms-eval, which is too large to install for the tests.
"""

import gc
import sys
import tomllib
import weakref
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from PIL import Image

from damro_jax import DamroError, Request
from damro_jax.inputs.messages import Turn
from damro_jax.integrations import batches
from damro_jax.integrations.lmms_tasks import kind_of, request_of, sampling_of

QUESTIONS = ["Is there a dog in the image?", "Is there a cat in the image?"]


@dataclass
class GenerationResult:
    text: str
    token_counts: object = None


class Lmms:
    def __init__(self):
        self.task_dict = {}

    @classmethod
    def create_from_arg_string(cls, arg_string, additional_config=None):
        return cls(**dict(pair.split("=") for pair in arg_string.split(",")), **additional_config or {})


@pytest.fixture(scope="module")
def adapter_class():
    """Found as lmms-eval finds it: by the entry point."""
    stand_ins = {
        "lmms_eval.api.instance": SimpleNamespace(GenerationResult=GenerationResult, TokenCounts=SimpleNamespace),
        "lmms_eval.api.model": SimpleNamespace(lmms=Lmms),
        "lmms_eval.models.registry_v2": SimpleNamespace(
            ModelManifest=lambda name, simple_class_path: (name, simple_class_path)
        ),
    }
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    with pytest.MonkeyPatch.context() as patches:
        for name, module in stand_ins.items():
            patches.setitem(sys.modules, name, module)
        name, path = resolve_name(project["entry-points"]["lmms_eval.models"]["damro"])()
        assert name == "damro"
        return resolve_name(path)


@pytest.fixture
def adapter(adapter_class, folder, tiny, photos):
    """Its rows ask one question about every picture, and then the next."""

    def make(**options):
        made = adapter_class(folder("llava"), **options)
        made.model, made.task_dict = tiny("llava"), {"pope": {"test": [*photos[:2], *photos[:2]]}}
        return made

    return make


def instances(second):
    def visual(path):
        return [Image.open(path).convert("RGB")]

    return [SimpleNamespace(args=(QUESTIONS[row // 2], second, visual, row, "pope", "test")) for row in range(4)]


def test_answers_are_the_engines_under_the_tasks_settings_and_pictures_are_shared(adapter, tiny, photos):
    model, pairs = tiny("llava"), [(photo, question) for question in QUESTIONS for photo in photos[:2]]
    found = adapter(outliers=3).generate_until(instances({"max_new_tokens": 4, "temperature": 0, "until": ["\n\n"]}))
    assert model.last_run["images"] == 2
    expected = model.generate(pairs, alpha=2, outliers=3, greedy=True, max_new_tokens=4)
    assert [each.text for each in found] == [each.text for each in expected]
    assert len({each.text for each in found}) > 1

    sampled = instances({"max_new_tokens": 4, "do_sample": True, "temperature": 3})[0]
    repeats = adapter(beta=0, seed=7).generate_until([sampled, sampled])
    settings = {"alpha": 2, "beta": 0, "temperature": 3, "max_new_tokens": 4}
    assert [each.text for each in repeats] == [model.generate(*pairs[0], seed=seed, **settings).text for seed in (7, 8)]


def test_a_likelihood_is_a_loss_without_the_cutoff(adapter, tiny, photos, capsys):
    found = adapter().loglikelihood([*instances(" a dog")[:2], instances(lambda doc: "no")[0]])
    asked = [(photos[0], QUESTIONS[0]), (photos[1], QUESTIONS[0]), (photos[0], QUESTIONS[0])]
    expected = tiny("llava").score(asked, None, ["a dog", "a dog", "no"], alpha=2, beta=0)
    assert [loss for loss, _ in found] == pytest.approx([-score.logprob for score in expected], abs=1e-4)
    assert all(0 < each.text[0] < 1e3 and each.text == each for each in found)
    adapter(beta=1).loglikelihood(instances(" a dog")[:2])
    assert "rules out 2 of 2 answers" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 0.7}, "--gen_kwargs"),
        ({"alfa": 1}, "unknown setting 'alfa'"),
        ({"outliers": 65}, "from 1 to 64"),
        ({"defaults": "popes"}, "defaults must be one of"),
        ({"max_pixels": 5000}, "does not apply"),
    ],
)
def test_bad_arguments_are_refused_before_the_weights_load(adapter_class, folder, options, message):
    with patch("damro_jax.model.Model.from_tensors") as load, pytest.raises(DamroError, match=message):
        adapter_class(folder("llava"), **options)
    load.assert_not_called()


def test_the_command_lines_batch_size_of_one_is_passed_over(adapter_class, folder):
    made = adapter_class.create_from_arg_string(f"pretrained={folder('llava')}", {"batch_size": "1", "device": "cuda"})
    assert made._batch_size is None


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"until": ["\n\n"], "do_sample": False, "temperature": 0.2, "top_p": 0}, {}),
        ({"temperature": 0, "do_sample": True, "top_k": None, "image_aspect_ratio": "original"}, {}),
        ({"temperature": 0.7, "top_p": 0.9}, {"greedy": False, "temperature": 0.7, "top_p": 0.9}),
        ({"do_sample": True, "top_p": 0}, {"greedy": False, "top_p": 1, "top_k": 1}),
        ({"num_beams": 3, "max_gen_toks": 9, "until": "Q:"}, {"beams": 3, "max_new_tokens": 9, "stop": ("Q:",)}),
        ({"until": ["\n\n", "Q:", ""], "repetition_penalty": 2}, {"stop": ("\n\n", "Q:"), "repetition_penalty": 2}),
    ],
)
def test_decoding_settings(given, expected):
    assert sampling_of(given) == {"greedy": True, "max_new_tokens": 1024, "stop": ()} | expected


def test_a_tasks_name_picks_the_defaults():
    names = ["pope_adv", "mme", "mmerealworld", "coco2017_cap_val", "mmstar"]
    assert list(map(kind_of, names)) == ["pope", "yes-or-no", "other", "caption", "other"]


def test_a_tasks_own_conversation_and_its_markers_place_the_pictures():
    def write(doc, lmms_eval_specific_kwargs=None):
        content = [{"type": "text", "text": lmms_eval_specific_kwargs["before"]}, {"type": doc, "url": "a.jpg"}]
        return [{"role": "user", "content": content}]

    class Task:
        config, lmms_eval_specific_kwargs = SimpleNamespace(doc_to_messages=write), {"before": "Look"}

        def doc_to_visual(self, doc):
            return ["a.jpg", "b.jpg"]

    visual = Task().doc_to_visual
    assert request_of("", visual, "image", own_messages=True) == (("a.jpg",), (Turn("user", ("Look", 0)),))
    assert request_of("<image> or <image>?", visual, "", own_messages=False).prompt == (
        Turn("user", (0, " or ", 1, "?")),
    )
    assert request_of("Which?", visual, "", own_messages=False) == (("a.jpg", "b.jpg"), "Which?")
    assert request_of("Why?", lambda doc: None, "", own_messages=True) == ((), "Why?")
    with pytest.raises(DamroError, match="part 2 must be"):
        request_of("", visual, "video", own_messages=True)


def test_only_one_batch_of_pictures_is_held_and_equal_ones_meet(monkeypatch):
    monkeypatch.setattr(batches, "BATCH_BYTES", 3 * 4 * 10 * 10)
    made = []

    def fetch(row):
        picture = Image.new("RGB", (10, 10), (row % 7, 0, 0))
        made.append(weakref.ref(picture))
        return Request((picture,), str(row))

    seen = []
    for places, requests in batches.batches([lambda row=row: fetch(row) for row in range(21)]):
        gc.collect()
        assert sum(each() is not None for each in made) == len({place % 7 for place in places}) <= 3
        assert [(request.image[0].getpixel((0, 0))[0], request.prompt) for request in requests] == [
            (place % 7, str(place)) for place in places
        ]
        seen.append(places)
    assert len(seen) == 3
    assert sorted(place for places in seen for place in places) == list(range(21))
