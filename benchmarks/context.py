"""The input of a case: one table in the formats that farfold and its peers take, prepared outside the timed calls."""

import copy
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import farfold as ff
from benchmarks.case import PeerUnavailableError
from benchmarks.landscapes import BenchmarkTable

SMALL_ROW_COUNT = 200


class RowSubset(NamedTuple):
    indices: Any  # an integer array of row positions
    pair_fraction: float  # the subset's number of row pairs divided by the table's


def _encode_categories(column):
    return column.cat.codes if column.dtype == "category" else column


@dataclass
class BenchmarkContext:
    """The table and settings of one run of a case."""

    table: BenchmarkTable | None
    directory: Path
    peer_row_count: int
    requested_tree_count: int | None = None
    exit_stack: ExitStack = field(default_factory=ExitStack)  # closed after the last timed call

    @cached_property
    def tree_count(self):
        """The requested number of trees, or a default that decreases with the row count."""
        if self.requested_tree_count:
            return self.requested_tree_count
        row_count = self.table.row_count if self.table else 0
        if row_count <= 2000:
            return 100
        return 30 if row_count <= 100_000 else 6

    @property
    def used_tree_count(self):
        """`tree_count` if the case has read it, and None otherwise."""
        return vars(self).get("tree_count")

    @property
    def raster_path(self):
        if self.table.raster_path is None:
            raise PeerUnavailableError("this case requires --rasters")
        return self.table.raster_path

    @cached_property
    def samples(self):
        return ff.read_samples(self.table.path, **self.table.read_options)

    @cached_property
    def domain(self):
        """The prediction domain: the table's raster, or else the bounding box of the samples."""
        import shapely

        bounds = self.samples.coordinates.agg(["min", "max"]).to_numpy().ravel()
        return ff.read_domain(self.table.raster_path or shapely.box(*bounds), self.samples, progress=False)

    @cached_property
    def arrays(self):
        """(X, y) in the peers' fastest format: float32, with category codes, and medians for missing values."""
        import numpy as np

        predictors = self.samples.to_xy()[0].apply(_encode_categories)
        X = np.ascontiguousarray(predictors.fillna(predictors.median()), np.float32)
        y = self.samples.y if self.table.is_classification else self.samples.y.astype(np.float32)
        return X, y

    def preload_samples(self):
        """Read and cache `samples`, so that no timed call includes reading them."""
        return self.samples

    def copy_samples(self):
        """Return a shallow copy of `samples`, so that what a call caches on the locations is not reused."""
        samples = copy.copy(self.samples)
        samples.locations = copy.copy(samples.locations)
        return samples

    def copy_points(self):
        """Return Cartesian coordinates in metres: (rows, 2) on the plane, or (rows, 3) on the sphere."""
        locations = self.samples.locations
        dimension_count = 3 if locations.is_spherical else 2
        return locations.points[:, :dimension_count].copy()

    def make_forest(self):
        """Return an unfitted farfold forest for the table's problem type."""
        forest_class = ff.ForestClassifier if self.table.is_classification else ff.ForestRegressor
        return forest_class(self.tree_count)

    def select_rows(self, max_count):
        """Return a subset of at most `max_count` evenly spaced rows."""
        import numpy as np

        row_count = len(self.samples)
        subset_size = min(max_count, row_count)
        indices = np.linspace(0, row_count - 1, subset_size).astype(int)
        return RowSubset(indices, subset_size * (subset_size - 1) / (row_count * (row_count - 1)))

    def make_temporary_path(self, name="out"):
        """Return the path `name` in a new, empty subdirectory of `directory`."""
        return Path(tempfile.mkdtemp(dir=self.directory), name)
