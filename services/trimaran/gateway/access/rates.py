"""A rate limit for each tenant."""

from collections.abc import Mapping
from typing import NamedTuple

from trimaran.model.errors import Code, ServingError

_MAX_TENANTS = 100_000
_MAX_INTERVAL_S = 1e9  # so that no rate is small enough to make a wait infinite


class Rate(NamedTuple):
    requests_per_s: float  # 0 is no limit
    burst: float


class RateLimitError(ServingError):
    def __init__(self, tenant: str, rate: Rate, wait_s: float) -> None:
        limit = f"tenant '{tenant}' is over its rate limit of {rate.requests_per_s:g} requests a second"
        super().__init__(Code.RESOURCE_EXHAUSTED, f"{limit}; retry in {wait_s:.3f} s")
        self.wait_s = wait_s


class TenantRateLimiter:
    """Token buckets, each kept as the time at which it is full again."""

    def __init__(self, default_requests_per_s: float) -> None:
        self._by_tenant: Mapping[str, Rate] = {}
        self._spellings: dict[str, str] = {}  # of the listed tenants, by their names with no letter case
        self._default = Rate(default_requests_per_s, max(1, default_requests_per_s))
        self._full_at_s: dict[str, float] = {}

    def assign(self, by_tenant: Mapping[str, Rate]) -> None:
        """A tenant whose rate changes starts afresh. What it owed at a low rate would shut it out at a high one."""
        for tenant in by_tenant.keys() | self._by_tenant.keys():
            if by_tenant.get(tenant) != self._by_tenant.get(tenant):
                self._full_at_s.pop(tenant, None)
        self._by_tenant = by_tenant
        self._spellings = {tenant.casefold(): tenant for tenant in by_tenant}

    def spend(self, tenant: str, now_s: float, requests: int = 1) -> None:
        """Raises RateLimitError unless there is room for a request. A refused one costs nothing."""
        if self._spellings and tenant not in self._by_tenant:
            tenant = self._spellings.get(tenant.casefold(), tenant)
        rate = self._by_tenant.get(tenant, self._default)
        if not rate.requests_per_s:
            return
        owed_s = max(self._full_at_s.get(tenant, now_s) - now_s, 0)
        interval_s = min(1 / rate.requests_per_s, _MAX_INTERVAL_S)
        wait_s = owed_s - (rate.burst - 1) * interval_s
        if wait_s > 1e-9:
            raise RateLimitError(tenant, rate, wait_s)
        if len(self._full_at_s) >= _MAX_TENANTS:
            self._full_at_s.clear()
        self._full_at_s[tenant] = now_s + owed_s + requests * interval_s
