"""Limit BLAS and OpenMP to one thread while farfold's tasks run in parallel."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

from threadpoolctl import ThreadpoolController

from farfold.execution.runner import Runner


@lru_cache(1)
def _get_controller(module_count: int) -> ThreadpoolController:
    """Return a cached controller, because finding the thread pools takes longer than a small task.

    `module_count` is only the cache key: a new thread pool can appear only when a module is imported.
    """
    return ThreadpoolController()


def _run_single_threaded[Key, Result](task_input: tuple[Callable[[Any, Key], Result], Any], key: Key) -> Result:
    function, shared = task_input
    # OpenMP's limit applies only to the calling thread, so each task sets it.
    with _get_controller(len(sys.modules)).limit(limits=1, user_api="openmp"):
        return function(shared, key)


def run_with_thread_limit[Key, Result](
    runner: Runner, function: Callable[[Any, Key], Result], shared: Any, keys: Iterable[Key]
) -> Iterator[Result]:
    """Yield `function(shared, key)` for each key, with BLAS and OpenMP limited to one thread.

    Use it in place of `Runner.run` for tasks that call BLAS or a user's model.
    """
    with _get_controller(len(sys.modules)).limit(limits=1):
        yield from runner.run(_run_single_threaded, (function, shared), keys)
