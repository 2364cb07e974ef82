"""Folds that keep the rows of a group together."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from farfold.errors import InputError
from farfold.folds.assignment import assign_balanced_folds
from farfold.folds.folds import Folds, get_complete_column, validate_fold_count
from farfold.folds.request import FoldRequest
from farfold.samples.samples import Samples, check_samples
from farfold.space.units import Distance


def _get_group_labels(samples: Samples, by: str | ArrayLike) -> pd.Series:
    """Return each row's group from a column name or an array of labels."""
    if isinstance(by, str):
        return get_complete_column(samples, by, "by", "Give every row a group.")
    if np.shape(by) == (len(samples),):
        group_labels = pd.Series(by)
        if not group_labels.hasnans:
            return group_labels
    raise InputError(
        f"`by` must be a column name, or {len(samples):,} labels with none missing, one for each row of the samples."
    )


def group_folds(
    samples: Samples,
    by: str | ArrayLike | None = None,
    k: int | None = None,
    *,
    buffer: Distance | None = None,
    seed: int = 0,
) -> Folds:
    """Make folds that keep the rows of each group, such as a site, together.

    Parameters
    ----------
    samples : Samples
        The samples to split.
    by : str or array-like, optional
        A column name, or one group label for each row of the samples. The default is the samples' `group` column.
    k : int, optional
        Assign the groups to this many folds of similar size. By default each group is one fold.
    buffer : float or str, optional
        Exclude training rows within this distance of the test fold. By default there is no buffer.
    seed : int, default 0
        The random seed of the assignment to `k` folds.

    Returns
    -------
    Folds

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=300).samples
    >>> ff.group_folds(samples, by=["a", "b", "c"] * 100)
    3 folds, from 3 groups
    """
    check_samples(samples)
    if by is None:
        by = samples.group
    if by is None:
        raise InputError("Group folds need a column with each row's group. Set `group` to the name of that column.")
    group_labels = _get_group_labels(samples, by)
    groups, group_names = pd.factorize(group_labels, sort=True)
    validate_fold_count(2 if k is None else k, len(group_names), "groups")
    description = f"from {len(group_names):,} groups"
    if isinstance(by, str):
        description += f" of {group_labels.name!r}"
    labels = groups.astype(np.int64) if k is None else assign_balanced_folds(groups, k, seed)
    return Folds(labels, "group", description, locations=samples.locations).with_buffer(buffer)


def build_groups(request: FoldRequest) -> Folds:
    """Build the folds for the scheme "group"."""
    column = request.argument or None
    fold_per_group = group_folds(request.samples, column)
    if fold_per_group.get_n_splits() <= request.k:
        return fold_per_group
    return group_folds(request.samples, column, request.k, seed=request.seed)


def build_from_column(request: FoldRequest) -> Folds:
    """Build the folds for the scheme "column"."""
    return Folds.from_column(request.samples, request.argument)
