"""A backend. It chooses no samples and draws nothing: it only decides where `self.job` runs."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import datapipe as dp


class FuturesLoader(dp.Backend):
    """Loads on executors that last for one epoch."""

    name = "futures"

    def run(self, tasks: Iterator[Any]) -> Iterator[Any]:
        count = self.workers.count
        if not count:
            yield from self.run_here(tasks)
            return
        # An executor for each worker, because a stream's task k must go to worker k % count.
        executors = [ThreadPoolExecutor(1) for _ in range(count)]
        pending: deque[Future[Any]] = deque()
        try:
            for number, task in enumerate(tasks):
                pending.append(executors[number % count].submit(self.job, task, alone=False))
                if len(pending) > count * self.workers.prefetch_factor:
                    yield self._result(pending.popleft())
            while pending:
                yield self._result(pending.popleft())
        finally:
            # This also runs when the training loop breaks off. Loads under way end before the next epoch starts.
            for executor in executors:
                executor.shutdown(wait=False, cancel_futures=True)
            wait([future for future in pending if not future.cancelled()], self.workers.timeout)

    def _result(self, future: Future[Any]) -> Any:
        if wait([future], self.workers.timeout).not_done:
            raise self.workers.timed_out()
        return future.result()
