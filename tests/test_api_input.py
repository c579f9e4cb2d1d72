"""Input to the Python API that would otherwise be misread in silence."""

import numpy as np
import pytest

from damro_jax import DamroError
from damro_jax.inputs.pictures import image_size
from damro_jax.methods import make_decoding
from damro_jax.methods.assignments import only_decoding


def test_a_misspelt_setting_is_refused_and_another_methods_is_passed_over():
    assert make_decoding("m3id", alpha=3) == make_decoding("m3id")
    with pytest.raises(DamroError, match="unknown setting 'alpah'; choose from alpha"):
        make_decoding("damro", alpah=3)


def test_a_word_for_false_does_not_turn_greedy_on():
    assert not only_decoding("damro", {"set": "damro.greedy=False"}).greedy
    with pytest.raises(DamroError, match="greedy must be true or false, not 'no'"):
        only_decoding("damro", {"set": "damro.greedy=no"})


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
