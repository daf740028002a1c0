"""Joins the metrics pages of one machine's schedulers."""

# A share of something that each scheduler has one of.
_AVERAGED = ("nv_cache_util",)


def merge_pages(pages: list[str]) -> str:
    """Each family appears once, and a series that several have is their sum."""
    if len(pages) == 1:
        return pages[0]
    heads: dict[str, dict[str, str]] = {}
    samples: dict[str, dict[str, list[float]]] = {}
    family = ""
    for line in (line for page in pages for line in page.split("\n") if line):
        if line.startswith("#"):
            _, keyword, family = line.split(" ", 3)[:3]
            heads.setdefault(family, {}).setdefault(keyword, line)
        else:
            series, _, value = line.rpartition(" ")
            samples.setdefault(family, {}).setdefault(series, []).append(float(value))
    lines: list[str] = []
    for family, head in heads.items():
        lines += head.values()
        for series, values in samples.get(family, {}).items():
            total = sum(values) / len(values) if family in _AVERAGED else sum(values)
            lines.append(f"{series} {repr(total).removesuffix('.0')}")
    return "".join(f"{line}\n" for line in lines)
