"""Random k-fold splits, and a single random holdout split."""

from numbers import Real

import numpy as np

from farfold.errors import InputError, validate_seed
from farfold.folds.folds import Folds, validate_fold_count
from farfold.folds.request import FoldRequest
from farfold.samples.samples import Samples, check_samples
from farfold.space.units import Distance


def random_folds(samples: Samples, k: int = 10, *, buffer: Distance | None = None, seed: int = 0) -> Folds:
    """Assign the rows to `k` folds at random. The fold sizes differ by at most one row.

    Parameters
    ----------
    samples : Samples
        The samples to split.
    k : int, default 10
        The number of folds.
    buffer : float or str, optional
        Exclude training rows within this distance of the test fold. By default there is no buffer.
    seed : int, default 0
        The random seed.

    Returns
    -------
    Folds

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=300).samples
    >>> ff.random_folds(samples, k=5)
    5 folds, drawn at random
    """
    check_samples(samples)
    permutation = np.random.default_rng(validate_seed(seed)).permutation(len(samples))
    labels = permutation % validate_fold_count(k, len(samples), "rows")
    return Folds(labels, "random", "drawn at random", locations=samples.locations).with_buffer(buffer)


def holdout_folds(samples: Samples, test_share: float = 0.3, *, buffer: Distance | None = None, seed: int = 0) -> Folds:
    """Make one random split, in which the test rows have the label 0 and the training rows have the label -1.

    Parameters
    ----------
    samples : Samples
        The samples to split.
    test_share : float, default 0.3
        The fraction of the rows to test, between 0 and 1.
    buffer : float or str, optional
        Exclude training rows within this distance of the test fold. By default there is no buffer.
    seed : int, default 0
        The random seed.

    Returns
    -------
    Folds

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=300).samples
    >>> train, test = next(ff.holdout_folds(samples).split())
    >>> len(train), len(test)
    (210, 90)
    """
    check_samples(samples)
    is_fraction = isinstance(test_share, Real) and 0 < test_share < 1
    test_count = round(len(samples) * float(test_share)) if is_fraction else 0
    if not 0 < test_count < len(samples):
        raise InputError(
            f"A holdout fraction (`test_share`) of {test_share!r} does not split {len(samples):,} rows into a test set "
            "and a training set. Give a fraction such as 0.3."
        )
    permutation = np.random.default_rng(validate_seed(seed)).permutation(len(samples))
    labels = np.where(permutation < test_count, 0, -1)
    description = f"a random {test_share:.0%} of the rows"
    return Folds(labels, "holdout", description, locations=samples.locations).with_buffer(buffer)


def build_random(request: FoldRequest) -> Folds:
    """Build the folds for the scheme "random"."""
    return random_folds(request.samples, request.parse_number(int, request.k), seed=request.seed)


def build_holdout(request: FoldRequest) -> Folds:
    """Build the folds for the scheme "holdout"."""
    return holdout_folds(request.samples, request.parse_number(float, 0.3), seed=request.seed)
