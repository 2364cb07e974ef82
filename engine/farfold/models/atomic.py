"""Make an estimator's `fit` all-or-nothing."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast


def restore_state_on_error[FitMethod: Callable[..., Any]](fit: FitMethod) -> FitMethod:
    """Decorate `fit` so that an error or an interrupt leaves the estimator's attributes as they were before the call.

    The snapshot is shallow, so `fit` must assign new objects and not modify those of an earlier fit.
    """

    @wraps(fit)
    def fit_atomically(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = dict(vars(self))
        try:
            return fit(self, *args, **kwargs)
        except BaseException:
            self.__dict__ = state
            raise

    return cast(FitMethod, fit_atomically)
