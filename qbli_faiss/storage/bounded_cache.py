"""Caches that share a process-wide budget, so that their total does not grow with shards and segments."""

import os
import random
import threading
import weakref
from collections.abc import Hashable
from typing import Any

type _CacheReference = weakref.ref[BoundedCache[Any, Any]]

_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Budget:
    """A limit on the total cost of the values in a set of caches.

    Above it, whole caches are cleared at random. A search visits all segments in order, so LRU would always
    evict the one that is needed next.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._total_cost = 0
        self._costs: dict[_CacheReference, int] = {}
        # Garbage collection can run while `_lock` is held, so its callback only appends to this list.
        self._dead_references: list[_CacheReference] = []
        self._random = random.Random(0)

    def reserve_cost(self, cache: BoundedCache[Any, Any], cost: int) -> None:
        """Charge `cost` to `cache`, after clearing enough caches. The caller holds `_lock`."""
        while True:
            while self._dead_references:
                self._total_cost -= self._costs.pop(self._dead_references.pop(), 0)
            if not self._costs or self._total_cost + cost <= self.limit:
                break
            reference = self._random.choice(list(self._costs))
            self._total_cost -= self._costs.pop(reference)
            if (evicted_cache := reference()) is not None:
                evicted_cache.values.clear()
        reference = weakref.ref(cache, self._dead_references.append)
        self._costs[reference] = self._costs.get(reference, 0) + cost
        self._total_cost += cost


class BoundedCache[Key: Hashable, Value]:
    """A thread-safe cache. An evicted value stays valid for those who hold it.

    Attributes:
        values: Read it with one `get`, because another thread can clear it at any time.
    """

    def __init__(self, budget: Budget) -> None:
        self.values: dict[Key, Value] = {}
        self._budget = budget

    def insert_value(self, key: Key, value: Value, cost: int) -> Value:
        """Cache `value` unless it exceeds the whole budget. Returns it, or the one that `key` already has."""
        with _lock:
            if key not in self.values and cost <= self._budget.limit:
                self._budget.reserve_cost(self, cost)
                self.values[key] = value
            return self.values.get(key, value)
