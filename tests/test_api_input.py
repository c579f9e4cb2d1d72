"""Input to the Python API that would otherwise be misread in silence."""

import numpy as np
import pytest

from damro_jax import DamroError
from damro_jax.inputs.pictures import image_size
from damro_jax.methods import Contrastive, Edited, Method, Outliers, WholeImage, make_decoding
from damro_jax.methods.assignments import only_decoding, read_value
from damro_jax.methods.branches import branching
from damro_jax.methods.identity import Shapes

SHAPES = Shapes(vocabulary=100, width=8, layers=2, heads=2, tile_side=16, ranked_tokens=4, image_tokens=4)


def test_a_misspelt_setting_is_refused_and_another_methods_is_passed_over():
    assert make_decoding("m3id", alpha=3) == make_decoding("m3id")
    with pytest.raises(DamroError, match="unknown setting 'alpah'; choose from alpha"):
        make_decoding("damro", alpah=3)


def test_a_word_for_false_does_not_turn_greedy_on():
    assert not only_decoding("damro", {"set": "damro.greedy=False"}).greedy
    with pytest.raises(DamroError, match="greedy must be true or false, not 'no'"):
        only_decoding("damro", {"set": "damro.greedy=no"})


def test_an_array_of_text_is_refused(tmp_path):
    np.save(tmp_path / "words.npy", np.array(["a"]))
    with pytest.raises(DamroError, match=r"words\.npy: not an array of numbers"):
        read_value(str(tmp_path / "words.npy"))


def mine(bases, *functions):
    return type("Mine", bases, dict.fromkeys(functions, lambda self, values, _: values))


def seeing(view):
    return type("Seeing", (Method,), {"full": lambda self: view})()


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (seeing(mine((WholeImage,), "mlp_out")()), "the hook is named mlp_output"),
        (seeing(mine((WholeImage,), "edit")()), "edit would never run"),
        (seeing(mine((Outliers, Edited), "edit")(3)), "edit would never run"),
        (seeing(mine((WholeImage,), "rank")()), "rank would never run"),
        (mine((Method,), "block_output")(), "block_output would never run"),
        (mine((Contrastive,), "negatives")(), r"needs negative\(\)"),
    ],
)
def test_code_that_would_never_run_is_refused(method, message):
    with pytest.raises(DamroError, match=message):
        branching(method, SHAPES)


def test_a_hook_may_have_a_helper_of_a_like_name():
    view = mine((WholeImage,), "mlp_out", "mlp_output")()
    assert branching(seeing(view), SHAPES).views == [view]


def test_a_web_address_is_named_as_one():
    with pytest.raises(DamroError, match="web addresses are not fetched"):
        image_size("https://example.invalid/dog.jpg")


def test_one_answer_serves_a_list_of_requests(tiny, photos):
    def scores(answer):
        return tiny("llava").score(photos[:2], "Is there a dog?", answer, method="original")

    expected = scores([[5, 6], [5, 6]])
    assert expected[0].logprob != expected[1].logprob
    assert scores([5, 6]) == scores(([5, 6], [5, 6])) == scores(np.array([[5, 6], [5, 6]])) == expected
    with pytest.raises(DamroError, match="an answer for each of the 2 requests"):
        scores([[5, 6]] * 3)
