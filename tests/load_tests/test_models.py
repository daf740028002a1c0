"""The timed requests are as varied as the benchmark says."""

from pathlib import Path

import pytest

from load_tests.models import ADD_SUB, IMAGE, IMAGE_IN, IMAGE_IN_OUT, LARGE, MLP, PIPELINE, SIMULATED, timed_questions


def first_input(question):
    return next(iter(question.inputs.values()))


@pytest.mark.parametrize("model", [ADD_SUB, PIPELINE, MLP, IMAGE, LARGE, IMAGE_IN, IMAGE_IN_OUT], ids=lambda m: m.name)
def test_every_other_question_has_its_own_id_and_shape(model):
    questions = timed_questions(model, Path(), 64)
    kinds = [(each.id, first_input(each).shape) for each in questions]
    usual = "", first_input(model.questions(Path())[0]).shape
    assert kinds[::2] == [usual, usual]
    assert [len(set(column)) for column in zip(*kinds, strict=True)] == [3, 3]


def test_every_image_is_of_the_size_that_its_row_names():
    for model, answer_bytes in ((IMAGE_IN, 4096), (IMAGE_IN_OUT, 602_112)):
        sizes = {(each.inputs["X"].nbytes, each.expected["Y"].nbytes) for each in timed_questions(model, Path(), 8)}
        assert sizes == {(602_112, answer_bytes)}


def test_a_model_with_many_questions_moves_on_in_each_round():
    questions = [each for number in range(3) for each in timed_questions(SIMULATED, Path(), 16, number)]
    assert len({first_input(each).tobytes() for each in questions}) == 48
    assert len({each.id for each in questions} - {""}) == 24
