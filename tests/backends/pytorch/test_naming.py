from collections import namedtuple

import pytest

from trimaran.backends.pytorch.naming import NamingError, Port, input_ports, leaves, match, output_ports

ARGUMENTS = [Port(("x",)), Port(("mask",)), Port(("scale",))]


def tree_paths(value):
    return [tree_path for tree_path, _ in leaves(value)]


@pytest.mark.parametrize(
    ("names", "positions"),
    [
        (["scale", "x"], [2, 0]),
        (["INPUT__2", "anything__0"], [2, 0]),
        (["first", "second"], [0, 1]),
        (["mask", "INPUT__0"], [1, 0]),
        (["x", "START__2", "END__1"], [0, 2, 1]),
        (["x", "other"], [0, 1]),
    ],
)
def test_names_and_indices_count_before_the_order(names, positions):
    assert match("input", names, ARGUMENTS) == dict(zip(names, positions, strict=True))


@pytest.mark.parametrize(
    ("names", "problem"),
    [
        (["INPUT__3"], "unexpected inference input 'INPUT__3', allowed inputs are: x, mask, scale"),
        (["a", "b", "c", "d"], "unexpected inference input 'd'"),
        (["a__1", "b__01"], "'a__1' and 'b__01' both mean the model's input 1"),
        (["ARGS[7]"], r"unexpected inference input 'ARGS\[7\]'"),
    ],
)
def test_a_name_that_fits_nothing_is_refused(names, problem):
    with pytest.raises(NamingError, match=problem):
        match("input", names, ARGUMENTS)


@pytest.mark.parametrize("names", [["mask", "typo"], ["typo", "START__2", "END__1"]])
def test_an_order_that_goes_against_a_name_is_refused(names):
    with pytest.raises(NamingError, match="by the config's order, which counts because the model has no 'typo'"):
        match("input", names, ARGUMENTS)


def test_a_named_tuples_fields_are_names_beside_its_positions():
    ports = output_ports(tree_paths((0, namedtuple("Found", "boxes scores")(0, 0))))
    assert ports[2].names == ("OUTPUT__2", "RESULT[1][1]", "scores")
    assert match("output", ["scores", "boxes"], ports) == {"scores": 2, "boxes": 1}
    assert match("output", ["a", "b"], ports) == {"a": 0, "b": 1}


def test_a_misspelt_key_is_not_taken_for_a_position():
    with pytest.raises(NamingError, match="'logit', allowed outputs are: loss, logits"):
        match("output", ["logit"], output_ports(tree_paths({"loss": 0, "logits": 0})))


def test_nested_values_have_a_name_an_ordinal_and_a_subscript():
    call = (0, {"mask": 0}, [0]), {"scale": 0}
    assert [port.names for port in input_ports(tree_paths(call), ["x", "options", "rest", "scale"])] == [
        ("x", "INPUT__0", "ARGS[0]"),
        ("mask", "INPUT__1", "ARGS[1][mask]"),
        ("INPUT__2", "ARGS[2][0]"),
        ("scale", "INPUT__3", "KWARGS[scale]"),
    ]
    assert [port.names for port in output_ports(tree_paths(0))] == [("OUTPUT__0", "RESULT")]
    assert [port.names for port in output_ports(tree_paths(({"k": 0}, {"k": ["some", "words"]})))] == [
        ("OUTPUT__0", "RESULT[0][k]"),  # a key that two values share names neither
        ("OUTPUT__1", "RESULT[1][k]"),
    ]
