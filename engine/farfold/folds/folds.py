"""The `Folds` class, which defines the test rows and the training rows of each split."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import batched, pairwise, tee
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from farfold.errors import MAX_ROWS, InputError, validate_integer
from farfold.execution.nearest import compute_nearest_squared, find_buffer_rings
from farfold.execution.runner import Runner, choose_runner
from farfold.plotting.notebook import NotebookDisplayMixin
from farfold.registry import FOLD_SCHEMES
from farfold.samples.samples import Samples, check_samples
from farfold.space.cells import build_proximity_filter
from farfold.space.extent import check_radius
from farfold.space.locations import Locations
from farfold.space.units import Distance, format_distance, parse_distance
from farfold_kernels.arrays import Array
from farfold_kernels.kd_tree import build_kd_tree, build_neighbor_index

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NO_BUFFER = -1.0  # a squared radius that excludes no row, not even one at the same location
_CENTERS_PER_BATCH = 4096
_MAX_INTEGER_LABEL = 2**53  # float64 represents every integer up to this exactly

# A splitter is often called from another library's parallel loop, so it starts no threads.
_SERIAL_RUNNER = choose_runner("cpu", workers=1, progress=False)


class FoldRows(NamedTuple):
    """The row indices of one fold."""

    test_rows: Array
    withheld_rows: Array  # the test rows and the rows in their buffer


def format_scheme_title(scheme: str, *, mid_sentence: bool = False) -> str:
    """Return a title such as "Block folds". With `mid_sentence`, return the form for the middle of a sentence."""
    title = FOLD_SCHEMES[scheme].title if scheme in FOLD_SCHEMES else None
    if not title:
        title = scheme.replace("_", "-")
        if not mid_sentence:
            title = title[:1].upper() + title[1:]
    return f"{title} folds"


@dataclass(frozen=True, eq=False, repr=False)
class Folds(NotebookDisplayMixin):
    """An assignment of rows to test folds, with optional buffers. It is also a scikit-learn splitter.

    Create it with a function such as `block_folds`, or with `Folds.from_labels` or `Folds.from_column`.

    Attributes
    ----------
    labels : ndarray of int, shape (n_rows,)
        The test fold of each row of the samples, or -1 for a row that is used only for training.
    scheme : str, default "given"
        The name of the fold scheme, such as "block".
    description : str, default "from labels"
        How the folds were made, as a phrase that can follow "10 folds,".
    locations : Locations, optional
        The locations of the rows. Buffers and plots require them.
    squared_radii : ndarray of float, shape (n_rows,), optional
        The buffer of each row as a squared chord length, which the kernels use. It is equal for all rows of a fold,
        and negative for a row without a buffer. `radii_m` gives it in metres.

    Examples
    --------
    >>> import farfold as ff
    >>> folds = ff.Folds.from_labels([0, 1, 0, -1])
    >>> [(train.tolist(), test.tolist()) for train, test in folds.split()]
    [([1, 3], [0, 2]), ([0, 2, 3], [1])]
    """

    labels: Array
    scheme: str = "given"
    description: str = "from labels"
    locations: Locations | None = field(default=None, kw_only=True)
    squared_radii: Array | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if (self.labels == self.labels[:1]).all() or self.labels.max() < 0:
            raise InputError(
                "The fold labels do not split the rows into a test set and a training set. "
                "Give at least two different labels."
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickle. Version 0.2.0 stored the buffers under the key "limits"."""
        vars(self).update({"squared_radii" if key == "limits" else key: value for key, value in state.items()})

    @classmethod
    def from_labels(cls, labels: ArrayLike, samples: Samples | None = None) -> "Folds":
        """Create folds from one label for each row.

        Parameters
        ----------
        labels : array-like, shape (n_rows,)
            The fold of each row of the samples, without the table rows that were dropped. Integers are used as they
            are, and -1 marks a row that is never tested. Other labels are numbered in sorted order.
        samples : Samples, optional
            The samples that the labels belong to. Without them, the folds cannot be plotted or buffered.

        Returns
        -------
        Folds

        Examples
        --------
        >>> import farfold as ff
        >>> ff.Folds.from_labels(["south", "north", "south"]).labels
        array([1, 0, 1])
        """
        folds = cls(_encode_labels(labels))
        if samples is None:
            return folds
        check_samples(samples)
        folds.check_length(len(samples))
        return replace(folds, locations=samples.locations)

    @classmethod
    def from_column(cls, samples: Samples, column: str, *, buffer: Distance | None = None) -> "Folds":
        """Create folds from a column of labels in the samples' table.

        Parameters
        ----------
        samples : Samples
            The samples to split.
        column : str
            The name of the column. Its values are interpreted as in `Folds.from_labels`.
        buffer : float or str, optional
            Exclude training rows within this distance of the test fold. By default there is no buffer.

        Returns
        -------
        Folds

        Examples
        --------
        >>> import farfold as ff
        >>> table = ff.demo_landscape(n=300).samples.to_frame().assign(fold=[0, 1, 2] * 100)
        >>> samples = ff.Samples(table, target="agb", crs="planar", drop="fold")
        >>> ff.Folds.from_column(samples, "fold")
        3 folds, from column 'fold'
        """
        labels = get_complete_column(samples, column, "column", "Use -1 for a row that is never tested.")
        folds = cls.from_labels(labels, samples)
        return replace(folds, scheme="column", description=f"from column {labels.name!r}").with_buffer(buffer)

    def to_column(self, samples: Samples) -> Any:
        """Return the labels as a column for the table that the samples were read from.

        Parameters
        ----------
        samples : Samples
            The samples that the folds were made from.

        Returns
        -------
        pandas.arrays.IntegerArray
            One label for each table row, with NA for the rows that were dropped.
        """
        self.check_length(len(samples))
        return pd.Series(self.labels, index=samples.rows, dtype="Int64").reindex(samples.table_rows).array

    def with_buffer(self, radius: Distance | None) -> "Folds":
        """Return these folds with a buffer around each test fold.

        Parameters
        ----------
        radius : float, str or None
            A row is used for training only if it is further than this from every test row. Give metres or a
            distance with a unit, such as "10km". With None, the folds are returned unchanged.

        Returns
        -------
        Folds
        """
        return self if radius is None else add_buffer(self, radius, "buffer")

    @property
    def title(self) -> str:
        """The title of the scheme, such as "Block folds"."""
        return format_scheme_title(self.scheme)

    @property
    def radii_m(self) -> Array | None:
        """The buffer radius of each row in metres, with NaN for a row without one. None if no row has a buffer."""
        if self.squared_radii is None:
            return None
        radii = self._require_locations().to_meters(np.abs(self.squared_radii))
        return np.where(self.squared_radii < 0, np.nan, radii)

    def _require_locations(self) -> Locations:
        if self.locations is None:
            raise InputError("These folds have no locations. Create them with Folds.from_labels(labels, samples).")
        return self.locations

    def check_length(self, row_count: int) -> None:
        """Raise `InputError` unless the folds have one label for each row.

        Parameters
        ----------
        row_count : int
            The number of rows in the table to split.
        """
        if row_count != len(self.labels):
            raise InputError(
                f"These folds are for {len(self.labels):,} rows, but the table has {row_count:,}. "
                "Create them from the same samples. Dropped rows have no label (see samples.rows)."
            )

    def list_test_sets(self) -> list[Array]:
        """Return the test rows of each fold.

        Returns
        -------
        list of ndarray
            The row indices of each fold, in ascending order of label.
        """
        return list(self._iterate_test_sets())

    def _iterate_test_sets(self) -> Iterator[Array]:
        # NumPy sorts 16-bit integers with a radix sort, which is faster.
        labels = self.labels.astype(np.int16) if self.labels.max() < 2**15 else self.labels
        untested_count = np.count_nonzero(labels < 0)
        sorted_rows = np.argsort(labels, kind="stable")[untested_count:]
        fold_starts = np.flatnonzero(np.diff(labels[sorted_rows])) + 1
        return (sorted_rows[start:stop] for start, stop in pairwise([0, *fold_starts.tolist(), len(sorted_rows)]))

    def find_single_row_buffers(
        self, test_sets: Iterable[Array], runner: Runner
    ) -> Iterator[tuple[Array, Array, Array]]:
        """Find the rows in the buffer of each single-row test set, in batches.

        Parameters
        ----------
        test_sets : iterable of ndarray
            The row indices of some folds. Folds with several rows or without a buffer are skipped.
        runner : Runner
            The runner that selects the device.

        Yields
        ------
        tuple of ndarray
            The result of `find_buffer_rings` for one test row.
        """
        if self.squared_radii is None:
            return
        center_rows = (rows[0] for rows in test_sets if len(rows) == 1 and self.squared_radii[rows[0]] >= 0)
        for batch in batched(center_rows, _CENTERS_PER_BATCH):
            centers = np.array(batch)
            points = self._require_locations().points
            yield from find_buffer_rings(points, centers, self.squared_radii[centers, None], runner)

    def iterate_withheld_rows(self, runner: Runner, test_sets: Iterable[Array] | None = None) -> Iterator[FoldRows]:
        """Yield the test rows of each fold, and the rows that are withheld from its training set.

        Parameters
        ----------
        runner : Runner
            The runner for the distance kernels.
        test_sets : iterable of ndarray, optional
            The row indices of the folds to process. By default all folds are processed.

        Yields
        ------
        FoldRows
            The indices of the test rows, and those of the test rows together with the rows in their buffer.
        """
        if test_sets is None:
            test_sets = self._iterate_test_sets()
        if self.squared_radii is None:
            yield from (FoldRows(test_rows, test_rows) for test_rows in test_sets)
            return
        get_proximity_filter = cache(
            lambda squared_radius: build_proximity_filter(self._require_locations().points, np.sqrt(squared_radius))
        )
        test_sets, lookahead = tee(test_sets)
        single_row_buffers = self.find_single_row_buffers(lookahead, runner)
        for test_rows in test_sets:
            squared_radius = self.squared_radii[test_rows[0]]
            if squared_radius < 0:
                yield FoldRows(test_rows, test_rows)
            elif len(test_rows) == 1:
                yield FoldRows(test_rows, next(single_row_buffers)[0])
            else:
                # The filter returns a superset of the buffer, so exact distances are needed only for its candidates.
                withheld_mask = get_proximity_filter(squared_radius)(test_rows)
                withheld_mask[test_rows] = False
                candidate_rows = np.flatnonzero(withheld_mask)
                points = self._require_locations().points
                squared_distances = _compute_squared_distances_to_fold(points, test_rows, candidate_rows, runner)
                withheld_mask[candidate_rows] = squared_distances <= squared_radius
                withheld_mask[test_rows] = True
                yield FoldRows(test_rows, np.flatnonzero(withheld_mask))

    def split(self, X: Any = None, y: Any = None, groups: Any = None) -> Iterator[tuple[Array, Array]]:
        """Return the training and test indices of each fold, as a scikit-learn splitter does.

        Parameters
        ----------
        X : array-like, optional
            The data to split. Only its number of rows is checked.
        y, groups : optional
            Ignored. They exist for compatibility with scikit-learn.

        Returns
        -------
        iterator of (ndarray, ndarray)
            The training row indices and the test row indices. Rows in the buffer are in neither.
        """
        if X is not None:
            self.check_length(X.shape[0] if hasattr(X, "shape") else len(X))
        all_rows = np.arange(len(self.labels))
        return (
            (np.delete(all_rows, withheld_rows), test_rows)
            for test_rows, withheld_rows in self.iterate_withheld_rows(_SERIAL_RUNNER)
        )

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of folds.

        Parameters
        ----------
        X, y, groups : optional
            Ignored. They exist for compatibility with scikit-learn.

        Returns
        -------
        int
        """
        sorted_labels = np.sort(self.labels[self.labels >= 0])
        return 1 + int(np.count_nonzero(np.diff(sorted_labels)))

    def plot(self, fold: int | None = None) -> "Figure":
        """Plot a map of the samples, coloured by fold.

        Parameters
        ----------
        fold : int, optional
            The label of one fold. The map then shows its test rows, training rows and excluded rows. If every fold
            is a single row, the default is the fold of the most central sample.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from farfold.plotting.folds import plot_fold_maps, plot_split

        locations = self._require_locations()
        if fold is None and self.get_n_splits() < len(self.labels):
            return plot_fold_maps(locations, {repr(self): self.labels})
        if fold is None:
            distances_to_center = np.linalg.norm(locations.points - np.median(locations.points, axis=0), axis=1)
            fold = self.labels[distances_to_center.argmin()]
        if fold < 0 or fold not in self.labels:
            raise InputError(f"There is no fold {fold}. Set `fold` to one of the labels.")
        fold_rows = next(self.iterate_withheld_rows(_SERIAL_RUNNER, [np.flatnonzero(self.labels == fold)]))
        return plot_split(locations, f"Fold {fold} of {self!r}", fold_rows.test_rows, fold_rows.withheld_rows)

    def __repr__(self) -> str:
        fold_count = self.get_n_splits()
        noun = "folds" if fold_count > 1 else "fold"
        return f"{fold_count:,} {noun}, {self.description}"


def _has_integer_labels(labels: pd.Series) -> bool:
    """Return whether all `labels` are integers of at least -1, which can be used without renumbering."""
    if labels.dtype.kind not in "iuf":
        return False
    is_in_range = labels.min() >= -1 and labels.max() <= _MAX_INTEGER_LABEL
    return bool(is_in_range and (labels.dtype.kind != "f" or (labels % 1 == 0).all()))


def _encode_labels(labels: ArrayLike) -> Array:
    """Validate a user's fold labels and return them as int64."""
    if np.ndim(labels) != 1:
        raise InputError(f"`labels` must have one label for each row, but its shape is {np.shape(labels)}.")
    series = pd.Series(labels)
    if not isinstance(series.dtype, np.dtype) or series.dtype.kind not in "iuf":
        series = series.astype(object).infer_objects()
    if series.hasnans:
        index = series.isna().to_numpy().argmax()
        raise InputError(f"The label at index {index} is missing. Use -1 for a row that is never tested.")
    codes = series.to_numpy() if _has_integer_labels(series) else pd.factorize(series, sort=True)[0]
    return codes.astype(np.int64)


def _compute_squared_distances_to_fold(points: Array, test_rows: Array, query_rows: Array, runner: Runner) -> Array:
    """Return the squared chord length from each of `query_rows` to the nearest of `test_rows`."""
    neighbor_index = build_neighbor_index(build_kd_tree(points.take(test_rows, axis=0)))
    return compute_nearest_squared(neighbor_index, points.take(query_rows, axis=0), runner)


def _check_training_rows_remain(folds: Folds, radius_m: float, option: str) -> None:
    """Raise `InputError` if a buffer of `radius_m` leaves any fold without training rows."""
    locations = folds._require_locations()
    points = locations.points
    if folds.get_n_splits() == len(points):
        check_radius(locations, radius_m, option)
        return
    squared_radius = locations.to_squared_radii(radius_m)[0]
    extreme_points = [points[row] for axis in points.T for row in (axis.argmin(), axis.argmax())]
    for test_rows in folds.list_test_sets():
        test_points = points.take(test_rows, axis=0)
        # An extreme point is usually outside the buffer, which avoids a search from every row.
        if any(locations.compute_distances(test_points, point).min() > radius_m for point in extreme_points):
            continue
        all_rows = np.arange(len(points))
        max_squared_distance = _compute_squared_distances_to_fold(points, test_rows, all_rows, _SERIAL_RUNNER).max()
        if max_squared_distance <= squared_radius:
            max_radius = format_distance(float(locations.to_meters(max_squared_distance)), round_down=True)
            raise InputError(
                f"A buffer of {format_distance(radius_m)} leaves fold {folds.labels[test_rows[0]]} with no training "
                f"rows. Keep `{option}` under {max_radius}, or make the folds more compact."
            )


def add_buffer(folds: Folds, radius: Distance, option: str) -> Folds:
    """Return `folds` with a buffer of `radius`. Error messages refer to the radius as the option named `option`."""
    radius_m = parse_distance(radius, option)
    locations = folds._require_locations()
    if folds.squared_radii is not None:
        raise InputError(f"These folds ({folds.description}) have a buffer already. Omit `{option}`.")
    squared_radii = np.repeat(locations.to_squared_radii(radius_m), len(folds.labels))
    _check_training_rows_remain(folds, radius_m, option)
    description = f"{folds.description}, with a buffer of {format_distance(radius_m)}"
    return replace(folds, description=description, squared_radii=squared_radii)


def check_folds(folds: Folds, samples: Samples) -> None:
    """Raise `InputError` unless `folds` is a `Folds` that can split `samples`."""
    if not isinstance(folds, Folds):
        raise InputError(
            f"Expected Folds, not {type(folds).__name__}. Use a function such as random_folds, or Folds.from_labels."
        )
    folds.check_length(len(samples))
    if folds.squared_radii is None:
        return
    if not np.array_equal(folds._require_locations().points, samples.locations.points):
        raise InputError("These folds have buffers around other locations. Create them from the same samples.")


def validate_fold_count(k: int, unit_count: int, unit_name: str, hint: str = "") -> int:
    """Return `k` as an int, or raise `InputError` if there are fewer than `k` units to assign to folds.

    `unit_name` is a plural such as "rows" or "groups". `hint` is appended to the last sentence of the message.
    """
    if validate_integer("k", k, 2, MAX_ROWS) > unit_count:
        advice = f"Set `k` to {unit_count:,} or fewer" if unit_count > 1 else "Supply samples from at least two"
        raise InputError(f"The number of {unit_name} is {unit_count:,}, too few for {k:,} folds. {advice}{hint}.")
    return int(k)


def get_complete_column(samples: Samples, name: str, option: str, hint: str) -> pd.Series:
    """Return the column `name`, which the option `option` refers to. Raise with `hint` if a value is missing."""
    check_samples(samples)
    labels = samples.column(name, option)
    if labels.hasnans:
        missing = labels.isna().to_numpy()
        row_number = samples.rows[missing.argmax()] + 1
        raise InputError(
            f"Column {labels.name!r} is empty in data row {row_number} ({missing.sum():,} missing in total). {hint}"
        )
    return labels
