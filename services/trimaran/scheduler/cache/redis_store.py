"""A store in Redis, which servers can share. When Redis is slow or away, look-ups miss at once until it is back."""

import asyncio
import logging

from redis import RedisError
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from trimaran.scheduler.cache.redis_settings import RedisSettings
from trimaran.scheduler.cache.store import OnEntry
from trimaran.wire.tasks import spawn

logger = logging.getLogger(__name__)

MAX_WAITING_LOOKUPS = 4096
MAX_UNWRITTEN_ENTRIES = 4096
MAX_UNWRITTEN_BYTES = 64 * 1024 * 1024
_RECONNECT_INTERVAL_S = 0.5
_KEY_PREFIX = b"trimaran:"
_FAILURES = (RedisError, OSError, UnicodeError)  # a timeout is an OSError, and a bad host name a UnicodeError


class RedisStore:
    """One task reads and one writes. Each sends all that has gathered during its last round trip."""

    def __init__(self, settings: RedisSettings) -> None:
        self.is_available = False
        self.unwritten_bytes = 0
        self._settings = settings
        self._redis = Redis(
            host=settings.host,
            port=settings.port,
            db=settings.db,
            username=settings.user,
            password=settings.password,
            socket_connect_timeout=settings.connect_timeout_s,
            socket_timeout=settings.socket_timeout_s,
            retry=Retry(NoBackoff(), 1),  # for a connection that Redis closed while it was idle
            protocol=2,
        )
        self._loop = asyncio.get_running_loop()
        self._lookups: list[tuple[bytes, OnEntry]] = []
        self._lookups_due_s = 0.0
        self._has_lookups = asyncio.Event()
        self._writes: dict[bytes, bytes] = {}
        self._has_writes = asyncio.Event()
        self._tasks = [spawn(self._keep_reading()), spawn(self._keep_writing())]

    def get(self, key: bytes, on_entry: OnEntry) -> None:
        if not self.is_available or len(self._lookups) >= MAX_WAITING_LOOKUPS:
            on_entry(None)
            return
        if not self._lookups:
            self._lookups_due_s = self._loop.time() + self._settings.wait_timeout_s
            self._has_lookups.set()
        self._lookups.append((key, on_entry))

    def put(self, key: bytes, entry: bytes) -> None:
        size_bytes = self.unwritten_bytes + len(entry)
        has_room = size_bytes <= MAX_UNWRITTEN_BYTES and len(self._writes) < MAX_UNWRITTEN_ENTRIES
        if self.is_available and has_room and key not in self._writes:
            self._writes[key] = entry
            self.unwritten_bytes = size_bytes
            self._has_writes.set()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await self._redis.aclose()

    async def _keep_reading(self) -> None:
        is_reported = False
        while True:
            try:
                await self._ping()
                logger.info("the response cache is using Redis at %s:%d", self._settings.host, self._settings.port)
                self.is_available, is_reported = True, False
                while True:
                    await self._has_lookups.wait()
                    await self._read()
            except _FAILURES as error:
                if not is_reported:
                    logger.warning("every request misses the response cache for now: %s", self._explain(error))
                    is_reported = True
            finally:
                self.is_available = False
                self._answer(self._take_lookups(), {})
            await asyncio.sleep(_RECONNECT_INTERVAL_S)

    async def _ping(self) -> None:
        """The first look-up may have to connect. The second must be quick enough for a request to wait for."""
        await self._redis.mget([_KEY_PREFIX])
        async with asyncio.timeout(self._settings.wait_timeout_s):
            await self._redis.mget([_KEY_PREFIX])

    async def _read(self) -> None:
        lookups, found = self._take_lookups(), {}
        keys = list({key for key, _ in lookups})
        try:
            async with asyncio.timeout_at(self._lookups_due_s):
                entries = await self._redis.mget([_KEY_PREFIX + key for key in keys])
            found = {key: entry for key, entry in zip(keys, entries, strict=True) if isinstance(entry, bytes)}
        finally:
            self._answer(lookups, found)

    def _take_lookups(self) -> list[tuple[bytes, OnEntry]]:
        self._has_lookups.clear()
        lookups, self._lookups = self._lookups, []
        return lookups

    def _answer(self, lookups: list[tuple[bytes, OnEntry]], found: dict[bytes, bytes]) -> None:
        for key, on_entry in lookups:
            self._loop.call_soon(on_entry, found.get(key))  # so that one that raises cannot strand the others

    async def _keep_writing(self) -> None:
        """A Redis that refuses writes, as a full one does, still serves hits."""
        is_reported = False
        while True:
            await self._has_writes.wait()
            try:
                await self._write()
                is_reported = False
            except _FAILURES as error:
                if not is_reported:
                    logger.warning("the response cache cannot store responses for now: %s", self._explain(error))
                    is_reported = True

    async def _write(self) -> None:
        self._has_writes.clear()
        writes, self._writes = self._writes, {}
        try:
            await self._redis.mset({_KEY_PREFIX + key: entry for key, entry in writes.items()})
        finally:
            self.unwritten_bytes -= sum(map(len, writes.values()))

    def _explain(self, error: Exception) -> str:
        settings = self._settings
        address = f"Redis at {settings.host}:{settings.port}"
        if isinstance(error, TimeoutError):
            return f"{address} took longer than wait_timeout, which is {settings.wait_timeout_s * 1000:g} ms"
        # Redis repeats the start of a command that it does not know, and that may be the one with the password.
        cause = str(error).partition(", with args")[0]
        if settings.password:
            cause = cause.replace(settings.password, "***")
        return f"{address} failed: {cause!r}"
