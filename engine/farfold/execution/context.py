"""The execution context of a call: a Dask cluster, checkpoints, both or neither.

The entry point sets the context once, and it applies to everything called from there. A task runs with an empty one.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from farfold.execution.cluster import DaskExecutor
    from farfold.io.checkpoints import Checkpoints


class ExecutionContext(NamedTuple):
    """The cluster that runs tasks and the checkpoints that store their results. Each is optional."""

    cluster: "DaskExecutor | None" = None
    checkpoints: "Checkpoints | None" = None


_LOCAL_CONTEXT = ExecutionContext()
_CURRENT_CONTEXT = ContextVar("execution_context", default=_LOCAL_CONTEXT)


def get_execution_context() -> ExecutionContext:
    return _CURRENT_CONTEXT.get()


@contextmanager
def _set_context(context: ExecutionContext) -> Iterator[None]:
    token = _CURRENT_CONTEXT.set(context)
    try:
        yield
    finally:
        _CURRENT_CONTEXT.reset(token)


def use_local_execution() -> AbstractContextManager[None]:
    """Return a context manager that runs tasks in this process, without Dask or checkpoints."""
    return _set_context(_LOCAL_CONTEXT)


@contextmanager
def use_execution_context(client: Any = None, checkpoints: "Checkpoints | None" = None) -> Iterator[None]:
    """Run tasks on the Dask `client` and store their results in `checkpoints`. None keeps the current setting."""
    cluster, current_checkpoints = get_execution_context()
    if client is not None:
        from farfold.execution.cluster import DaskExecutor

        cluster = DaskExecutor(client)
    with _set_context(ExecutionContext(cluster, checkpoints or current_checkpoints)):
        yield


def use_client_argument[**Options, Result](function: Callable[Options, Result]) -> Callable[Options, Result]:
    """Decorate a public function so that its tasks run on the Dask cluster of its `client` argument."""

    @wraps(function)
    def call_with_client(*arguments: Options.args, **options: Options.kwargs) -> Result:
        with use_execution_context(options.get("client")):
            return function(*arguments, **options)

    return call_with_client
