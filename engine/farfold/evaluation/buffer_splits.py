"""The splits of buffered leave-one-out: one job for each test row at each radius."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd

from farfold.evaluation.splits import JobSegment, Splits, batch_jobs
from farfold.execution.nearest import find_buffer_rings
from farfold.execution.runner import Runner
from farfold.space.locations import Locations
from farfold_kernels.arrays import Array
from farfold_kernels.kd_tree import build_kd_tree

_MAX_CACHED_ROWS = 16_000_000  # lists beyond this total are computed again for each model


class _WithheldList(NamedTuple):
    rows: Array
    prefix_lengths: Array  # how many of `rows` each of its jobs withholds


class _TestRowBuffers(NamedTuple):
    """The buffers of one test row."""

    withheld_lists: list[_WithheldList]  # one list for all radii, or with thinning one for each radius
    nearest_train_m: Array  # (radii,)


@dataclass(frozen=True, eq=False)
class _BufferFinder:
    locations: Locations
    squared_radii: Array
    runner: Runner
    thinning_order: Array | None

    def find_buffers(self, test_rows: Array) -> Iterator[_TestRowBuffers]:
        """Yield the buffers of each of `test_rows`."""
        squared_radii = np.tile(self.squared_radii, (len(test_rows), 1))
        rings = find_buffer_rings(self.locations.points, test_rows, squared_radii, self.runner)
        for test_row, (buffer_rows, ring_stops, outside_squared) in zip(test_rows, rings, strict=True):
            if self.thinning_order is None:
                nearest_train_m = self.locations.to_meters(outside_squared)
                yield _TestRowBuffers([_WithheldList(buffer_rows, ring_stops)], nearest_train_m)
            else:
                yield self._thin_training_sets(test_row, buffer_rows, ring_stops, self.thinning_order)

    def _thin_training_sets(
        self, test_row: int, buffer_rows: Array, ring_stops: Array, thinning_order: Array
    ) -> _TestRowBuffers:
        """Add rows in `thinning_order` to each buffer, until it withholds as many rows as the largest."""
        points = self.locations.points
        distances = self.locations.compute_distances(points, points[test_row])
        candidates = thinning_order[: len(buffer_rows)]
        train_mask = np.ones(len(points), bool)
        withheld_lists = []
        nearest_train_m = np.empty(len(ring_stops))
        for radius_index, stop in enumerate(ring_stops):
            train_mask[buffer_rows[:stop]] = False
            thinned_rows = candidates[train_mask[candidates]][: len(buffer_rows) - stop]
            train_mask[thinned_rows] = False
            nearest_train_m[radius_index] = distances.min(where=train_mask, initial=np.inf)
            train_mask[thinned_rows] = True
            withheld_lists.append(_WithheldList(np.r_[buffer_rows[:stop], thinned_rows], ring_stops[-1:]))
        return _TestRowBuffers(withheld_lists, nearest_train_m)


def build_buffer_splits(
    locations: Locations,
    test_rows: Array,
    repeat_indices: Array,
    radii: Array,
    runner: Runner,
    *,
    thinning_order: Array | None = None,
    label: str = "Buffers",
    min_train_rows: int = 1,
) -> Splits:
    """Return the jobs by test row and then radius, without those that leave fewer than `min_train_rows`.

    `thinning_order` is a permutation of the samples. If it is given, every job also withholds rows in that order
    until its training set is as small as that of the largest radius.
    """
    finder = _BufferFinder(locations, locations.to_squared_radii(radii), runner, thinning_order)
    row_count = len(locations.x)
    nearest_train_m = []
    withheld_counts = []
    cached_buffers = []
    listed_row_count = 0
    for buffers in finder.find_buffers(test_rows):
        nearest_train_m.append(buffers.nearest_train_m)
        for withheld_list in buffers.withheld_lists:
            withheld_counts.append(withheld_list.prefix_lengths)
            listed_row_count += len(withheld_list.rows)
        if listed_row_count <= _MAX_CACHED_ROWS:
            cached_buffers.append(buffers)

    def iterate_segments() -> Iterator[JobSegment]:
        all_buffers = chain(cached_buffers, finder.find_buffers(test_rows[len(cached_buffers) :]))
        for test_row, buffers in zip(test_rows, all_buffers, strict=True):
            for withheld_rows, prefix_lengths in buffers.withheld_lists:
                prefix_lengths = prefix_lengths[row_count - prefix_lengths >= min_train_rows]
                if len(prefix_lengths):
                    queries = np.full(len(prefix_lengths), test_row)
                    yield JobSegment(withheld_rows[: prefix_lengths[-1]], queries, prefix_lengths)

    columns = {
        "radius_m": np.tile(radii, len(test_rows)),
        "repeat": np.repeat(repeat_indices, len(radii)),
        "nearest_train_m": np.concatenate(nearest_train_m),
        "n_train": row_count - np.concatenate(withheld_counts),
    }
    keep_mask = columns["n_train"] >= min_train_rows
    queries = np.repeat(test_rows, len(radii))[keep_mask]
    table = pd.DataFrame(columns)[keep_mask].reset_index(drop=True)
    row_order = build_kd_tree(locations.points).order
    return Splits(label, queries, table, len(queries), lambda: batch_jobs(iterate_segments(), row_count), row_order)
