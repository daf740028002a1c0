"""Which optimisation profile runs a batch, and which batches get a CUDA graph."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

from trimaran.backends.interface import Config
from trimaran.model.errors import Code, ServingError, invalid
from trimaran.model.tensor import Shape, format_shape

# What a profile bounds, by input: its shape or, for a shape tensor, its values. Either way the batch size is first.
Extents: TypeAlias = dict[str, Shape]

_GRAPH_BATCH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16)


class MisfitError(ServingError):
    """No profile takes a batch's shapes, so nothing of it has run."""

    def __init__(self, reasons: str) -> None:
        message = f"no optimization profile that the instance uses fits the batch: {reasons}"
        super().__init__(Code.INVALID_ARGUMENT, message)


class Profile(NamedTuple):
    number: int
    smallest: Extents
    best: Extents
    largest: Extents

    def misfit(self, extents: Extents) -> str | None:
        """Why this profile cannot run the batch."""
        for name, extent in extents.items():
            smallest, largest = self.smallest[name], self.largest[name]
            if len(extent) != len(smallest):
                return f"input '{name}' is {format_shape(extent)}, but the engine takes {len(smallest)} dimensions"
            for axis, (size, low, high) in enumerate(zip(extent, smallest, largest, strict=True)):
                if not low <= size <= high:
                    return (
                        f"model expected the shape of dimension {axis} to be between {low} and {high} "
                        f"but received {size}, for input '{name}'"
                    )
        return None

    def distance(self, extents: Extents) -> int:
        return sum(
            abs(size - best) for name in extents for size, best in zip(extents[name], self.best[name], strict=True)
        )

    def batch_sizes(self, batched_inputs: Collection[str]) -> range:
        return range(
            max((self.smallest[name][0] for name in batched_inputs), default=1),
            min((self.largest[name][0] for name in batched_inputs), default=0) + 1,
        )


def choose_profile(profiles: Sequence[Profile], extents: Extents) -> Profile:
    """Of those that fit, the one that was tuned for the nearest shapes."""
    if fitting := [profile for profile in profiles if not profile.misfit(extents)]:
        return min(fitting, key=lambda profile: profile.distance(extents))
    raise MisfitError("; ".join(f"in profile {profile.number}, {profile.misfit(extents)}" for profile in profiles))


def with_batch_size(extents: Extents, batched_inputs: Collection[str], rows: int) -> Extents:
    return {name: (rows, *extent[1:]) if name in batched_inputs else extent for name, extent in extents.items()}


def largest_batch(profile: Profile, batched_inputs: Collection[str], max_batch_size: int) -> Extents:
    sizes = profile.batch_sizes(batched_inputs)
    return with_batch_size(profile.largest, batched_inputs, min(sizes.stop - 1, max(sizes.start, max_batch_size)))


def graph_batches(config: Config, profiles: Sequence[Profile], batched_inputs: Collection[str]) -> list[Extents]:
    """Those in `graph_spec`, or else each profile's best shapes at common batch sizes."""
    if specs := config["optimization"]["cuda"].get("graph_spec"):
        return [_specified_batch(spec, profiles, batched_inputs) for spec in specs]
    preferred = config.get("dynamic_batching", {}).get("preferred_batch_size", ())
    most = config["max_batch_size"]
    sizes = sorted({size for size in (*_GRAPH_BATCH_SIZES, *preferred, most) if size <= most})
    batches = [(profile, with_batch_size(profile.best, batched_inputs, rows)) for profile in profiles for rows in sizes]
    return [batch for profile, batch in batches if not profile.misfit(batch)]


def _specified_batch(spec: Config, profiles: Sequence[Profile], batched_inputs: Collection[str]) -> Extents:
    names = profiles[0].best.keys()
    if spec["input"].keys() != names:
        raise invalid(f"each graph_spec must give the dims of exactly these inputs: {', '.join(names)}")
    batch = {}
    for name in names:
        dims = tuple(map(int, spec["input"][name]["dim"]))  # Triton's JSON has these as strings
        batch[name] = (spec["batch_size"], *dims) if name in batched_inputs else dims
    if all(profile.misfit(batch) for profile in profiles):
        raise invalid(f"a graph_spec fits no optimization profile that the instance uses: {profiles[0].misfit(batch)}")
    return batch
