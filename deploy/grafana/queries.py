"""PromQL, narrowed by a dashboard's variables."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Scope:
    matchers: tuple[str, ...]

    def where(self, *matchers: str) -> "Scope":
        return Scope((*self.matchers, *matchers))

    def series(self, metric: str) -> str:
        return f"{metric}{{{', '.join(self.matchers)}}}"

    def total(self, gauge: str, by: str = "") -> str:
        return _sum(self.series(gauge), by)

    def most(self, gauge: str, by: str) -> str:
        """For a value that an old pod and its successor may both report for a moment."""
        return f"max by ({by}) ({self.series(gauge)})"

    def rate(self, counter: str, by: str = "") -> str:
        return _sum(f"rate({self.series(counter)}[$__rate_interval])", by)

    def increase(self, counter: str, by: str = "") -> str:
        return _sum(f"increase({self.series(counter)}[$__rate_interval])", by)

    def ratio(self, counter: str, per_counter: str, by: str = "") -> str:
        return f"{self.rate(counter, by)} / {self.rate(per_counter, by)}"

    def mean(self, histogram: str, by: str = "") -> str:
        return self.ratio(f"{histogram}_sum", f"{histogram}_count", by)

    def quantile(self, fraction: float, histogram: str, by: str = "") -> str:
        return f"histogram_quantile({fraction}, {self.rate(f'{histogram}_bucket', f'le, {by}' if by else 'le')})"


def _sum(expression: str, by: str) -> str:
    return f"sum by ({by}) ({expression})" if by else f"sum({expression})"


# "All" is `.*`, which also matches a series that has no such label, as outside Kubernetes.
EVERYTHING = Scope(())
NAMESPACE = EVERYTHING.where('namespace=~"$namespace"')
RELEASE = NAMESPACE.where('release=~"$release"')
MODEL = RELEASE.where('model="$model"')
POOL = RELEASE.where('pool=~"$pool"')
