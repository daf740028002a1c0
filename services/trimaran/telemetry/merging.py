"""Joins the metrics pages of one machine's processes."""

# A share of something that each scheduler has one of.
_AVERAGED = ("nv_cache_util",)
_HEAD = "\n# HELP "


def merge_pages(pages: list[str]) -> str:
    """Each family appears once, and a series that several have is their sum."""
    by_family: dict[str, list[str]] = {}
    for page in pages:
        for block in f"\n{page}".removesuffix("\n").split(_HEAD)[1:]:
            by_family.setdefault(block.partition(" ")[0], []).append(block)
    return "".join(f"# HELP {_merge(family, blocks)}\n" for family, blocks in by_family.items())


def _merge(family: str, blocks: list[str]) -> str:
    """A block has two lines of head, and then its samples."""
    if len(blocks) == 1:  # requests wait meanwhile, so only what several pages have is parsed
        return blocks[0]
    samples: dict[str, list[float]] = {}
    for block in blocks:
        for line in block.split("\n")[2:]:
            series, _, value = line.rpartition(" ")
            samples.setdefault(series, []).append(float(value))
    lines = blocks[0].split("\n", 2)[:2]
    for series, values in samples.items():
        total = sum(values) / len(values) if family in _AVERAGED else sum(values)
        lines.append(f"{series} {repr(total).removesuffix('.0')}")
    return "\n".join(lines)
