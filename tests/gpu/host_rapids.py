"""Fakes of cuDF and cuML that use host_cupy's arrays. They test farfold's logic, not RAPIDS itself.

They implement only the functions that farfold calls. Each call is recorded in `calls`, and check_rapids.py binds the
recorded arguments to the signatures of the real libraries.
"""

from functools import wraps
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np
import pandas as pd
from sklearn import ensemble

import host_cupy

calls = []  # (qualified name, positional arguments, keyword arguments) of each call
RECORDED_FUNCTIONS = set()  # the qualified names of the functions whose calls are recorded


def _to_numpy(array):
    """Return the NumPy array that backs an emulated device array, without counting a transfer."""
    return array._array if isinstance(array, host_cupy.ndarray) else array


def _copy_if_array(argument):
    """Return a host copy of an array, and None for any other value, so that `calls` holds no emulated device memory."""
    if isinstance(argument, np.ndarray | host_cupy.ndarray):
        return np.array(_to_numpy(argument))
    return None


def _record_calls(function):
    """Decorate `function` so that each call is appended to `calls`."""
    RECORDED_FUNCTIONS.add(function.__qualname__)

    @wraps(function)
    def record_and_call(*arguments, **options):
        calls.append((function.__qualname__, [_copy_if_array(argument) for argument in arguments], options))
        return function(*arguments, **options)

    return record_and_call


class Series:
    """A fake of `cudf.Series` that wraps a pandas Series."""

    __module__ = "cudf.core.series"

    def __init__(self, series):
        self._series = series
        self.dtype = series.dtype

    @_record_calls
    def astype(self, dtype):
        return Series(self._series.astype(dtype))

    @_record_calls
    def to_cupy(self, *, na_value):
        assert self.dtype == float, f"na_value=NaN requires a float64 column, not {self.dtype}"
        return host_cupy.asarray(self._series.to_numpy(na_value=na_value))

    @_record_calls
    def to_pandas(self):
        host_cupy.device.bytes_to_host += self._series.memory_usage(index=False)
        return self._series.copy()


class DataFrame:
    """A fake of `cudf.DataFrame` that wraps a pandas DataFrame."""

    __module__ = "cudf.core.dataframe"

    @_record_calls
    def __init__(self, data, *, nan_as_null=None):
        if isinstance(data, pd.DataFrame):
            self._frame = data
        else:
            self._frame = pd.DataFrame({name: _to_numpy(column) for name, column in data.items()})
        self.columns = self._frame.columns

    def __len__(self):
        return len(self._frame)

    def __getitem__(self, name):
        return Series(self._frame[name])

    @_record_calls
    def take(self, indices):
        return DataFrame(self._frame.take(_to_numpy(indices)))


@_record_calls
def read_parquet(filepath_or_buffer, *, columns, use_pandas_metadata):
    return DataFrame(pd.read_parquet(filepath_or_buffer, columns=columns))


class _BaseForest:
    """A forest that checks cuML's requirements on settings and inputs, and delegates to scikit-learn."""

    def __init__(self, estimator_class, settings):
        for name, value in settings.items():
            assert type(value) in (int, float, str, type(None)), f"{name} has the type {type(value)}"
        supported_names = estimator_class().get_params()
        self.settings = settings
        self._estimator = estimator_class(**{name: settings[name] for name in settings if name in supported_names})

    def _fit(self, X, y):
        assert not np.isnan(_to_numpy(X)).any()
        assert self.settings["n_bins"] <= len(X)
        self.feature_importances_ = self._estimator.fit(_to_numpy(X), y).feature_importances_


class RandomForestRegressor(_BaseForest):
    """A fake of `cuml.ensemble.RandomForestRegressor`."""

    @_record_calls
    def __init__(self, **settings):
        super().__init__(ensemble.RandomForestRegressor, settings)

    @_record_calls
    def fit(self, X, y):
        self._fit(X, y)

    @_record_calls
    def predict(self, X):
        return self._estimator.predict(_to_numpy(X))


class RandomForestClassifier(_BaseForest):
    """A fake of `cuml.ensemble.RandomForestClassifier`."""

    @_record_calls
    def __init__(self, **settings):
        super().__init__(ensemble.RandomForestClassifier, settings)

    @_record_calls
    def fit(self, X, y):
        assert np.array_equal(np.unique(y), np.arange(y.max() + 1)), "class labels must be consecutive from 0"
        self._fit(X, y)

    @_record_calls
    def predict_proba(self, X):
        return self._estimator.predict_proba(_to_numpy(X))


def _make_module(name, *members):
    """Return a fake module for `sys.modules`. `importlib.util.find_spec` needs its `__spec__`."""
    return SimpleNamespace(__spec__=ModuleSpec(name, None), **{member.__name__: member for member in members})


MODULES = {
    "cudf": _make_module("cudf", DataFrame, Series, read_parquet),
    "cuml": _make_module("cuml"),
    "cuml.ensemble": _make_module("cuml.ensemble", RandomForestRegressor, RandomForestClassifier),
}
