"""Lets ranks that never wait for the helper agree on their mean losses, and on when to save."""

import time
from collections.abc import Callable

from ballast.train._ranks import Ranks
from ballast.train._reporter import Later

# A collective costs more than all the rest of a report, so quick batches share one.
_ROUND_SECONDS = 1.0
_MOST_BATCHES = 32


class Poll:
    """All ranks make the same calls, and see the same `called`."""

    def __init__(self, ranks: Ranks, wants_save: Callable[[], bool]) -> None:
        self._ranks = ranks
        self._wants_save = wants_save
        # Some rank has asked all to save. The caller clears it.
        self.called = False
        self._batches: list[tuple[Later, Callable[[Later], None]]] = []
        self._span = 1
        self._began = time.monotonic()
        self._round: Callable[[], list[float]] | None = None

    def add(self, loss: Later, publish: Callable[[Later], None]) -> None:
        """A later call gives `publish` the loss's mean over the ranks."""
        # Each has had a whole batch to arrive: the round from the peers, the losses from the GPU.
        self._count()
        if len(self._batches) >= self._span:
            self._start()
        self._batches.append((loss, publish))

    def settle(self) -> None:
        """Publishes every batch, and waits for the other ranks if there was one."""
        self._count()
        if self._batches:
            self._start()
            self._count()

    def _start(self) -> None:
        batches, self._batches, count = self._batches, [], self._ranks.count
        began, self._began = self._began, time.monotonic()
        span = len(batches) * _ROUND_SECONDS / (self._began - began)
        losses = [loss() if callable(loss) else loss for loss, _ in batches]
        self._round = sums = self._ranks.start_sum([*losses, span, self._wants_save()])

        def mean(place: int) -> Later:
            return lambda: sums()[place] / count

        for place, (_, publish) in enumerate(batches):
            publish(mean(place))

    def _count(self) -> None:
        if self._round:
            *_, spans, requests = self._round()
            self._round = None
            self._span = max(1, min(int(spans / self._ranks.count), _MOST_BATCHES))
            self.called |= requests > 0
