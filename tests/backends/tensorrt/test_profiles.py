import pytest

from trimaran.backends.tensorrt.profiles import Profile, choose_profile
from trimaran.model.errors import ServingError

SHORT = Profile(0, {"X": (1, 1)}, {"X": (1, 16)}, {"X": (8, 128)})
LONG = Profile(1, {"X": (1, 32)}, {"X": (1, 100)}, {"X": (2, 512)})


@pytest.mark.parametrize(
    ("shape", "chosen"), [((1, 8), SHORT), ((1, 57), SHORT), ((1, 59), LONG), ((3, 100), SHORT), ((2, 512), LONG)]
)
def test_the_nearest_profile_that_fits_is_chosen(shape, chosen):
    assert choose_profile([SHORT, LONG], {"X": shape}) is chosen


def test_each_profile_says_why_it_does_not_fit():
    with pytest.raises(
        ServingError, match=r"profile 0, .*dimension 1 .* 1 and 128.*profile 1, .*dimension 0 .* 1 and 2"
    ):
        choose_profile([SHORT, LONG], {"X": (3, 200)})
