"""Each pool's figures, as Ray metrics."""

from collections.abc import Collection

from ray.util.metrics import Gauge

from tune_headroom.core.ledger import Ledger

_OF_POOLS = {
    "room": "Bytes that the sweep could hold in the pool.",
    "used": "Bytes that the sweep's trials hold.",
    "reserved": "Bytes reserved for the trials that have been admitted.",
}


class Gauges:
    def __init__(self, sweep: str) -> None:
        self._sweep = {"sweep": sweep}
        self._of_pools = [
            Gauge(f"tune_headroom_pool_{name}_bytes", text, ("sweep", "pool", "kind"))
            for name, text in _OF_POOLS.items()
        ]
        self._waiting = Gauge("tune_headroom_trials_waiting", "Not yet admitted.", ("sweep",))
        self._published: dict[str, dict[str, str]] = {}

    def publish(self, ledger: Ledger) -> None:
        gone, self._published = self._published, {}
        for node in ledger.nodes.values():
            for pool in node.pools:
                attempts = (attempt for attempt in node.attempts.values() if pool in attempt.pools)
                reserved = sum(
                    attempt.expected(pool.kind) for attempt in attempts if attempt.admitted
                )
                self._published[pool.id] = tags = {
                    **self._sweep,
                    "pool": pool.id,
                    "kind": pool.kind,
                }
                self._set(tags, (pool.room, pool.reading.ours, reserved))
        self._zero([tags for pool, tags in gone.items() if pool not in self._published])
        self._waiting.set(len(ledger.waiting()), self._sweep)

    def close(self) -> None:
        self._zero(self._published.values())
        self._waiting.set(0, self._sweep)

    def _zero(self, pools: Collection[dict[str, str]]) -> None:
        """A gauge keeps its last value for as long as the driver lives."""
        for tags in pools:
            self._set(tags, (0, 0, 0))

    def _set(self, tags: dict[str, str], values: tuple[int, int, int]) -> None:
        for gauge, value in zip(self._of_pools, values, strict=True):
            gauge.set(value, tags)
