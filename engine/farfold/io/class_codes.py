"""Decide whether the whole numbers in a column or band are class codes or quantities, such as counts."""

import re
from enum import Enum, auto

import numpy as np

from farfold.io.tables.column_names import tokenize_name
from farfold_kernels.arrays import Array

_CLASS_NAME_PATTERN = re.compile(
    r"\b(\w*(class|type|code|label|category)|classes|classification|klasse|clase|classe|id|presence"
    r"|land ?(cover|use)|lulc|lu|nlcd|corine|clc|worldcover|igbp|biome|ecoregion|geology|lithology"
    r"|lc(?! 0)"  # LC08 is Landsat 8
    r"|(soil|habitat|crop|vegetation)$)\b"
)
_QUANTITY_NAME_PATTERN = re.compile(
    r"\b(n|num|number|counts?|total|sum|richness|abundance|individuals|density|percent|percentage|pct|age|years?"
    r"|diversity|fraction|share|area|days|height|depth|diameter|dbh|agb|biomass"
    r"|(tree|canopy) ?cover)\b"
)
_MIN_VALUE_COUNT = 10
_MIN_MEAN_REPEATS = 3  # of a distinct value
_MAX_NAMED_CODE_COUNT = 256
_MAX_CODE_COUNT = 50  # CORINE, one of the largest common legends, has 44 classes
_MAX_CONSECUTIVE_CODE_COUNT = 20
_MAX_HISTOGRAM_SIZE = 1000
_MIN_FIT_PROBABILITY = 0.02
_MIN_FIT_EVIDENCE = 150  # rows times the largest value. With less, the test would also accept class codes.
_MIN_TAILED_VALUE_COUNT = 7
_MAX_TAIL_FRACTION = 0.05  # of the rows, in the two largest values
_MIN_VALLEY_SIGMAS = 3


class NumberKind(Enum):
    """The meaning of the numbers in a column or band."""

    QUANTITY = auto()
    CLASSES = auto()
    AMBIGUOUS = auto()


def has_class_name(name: str) -> bool:
    """Return whether `name` denotes classes, as `soil_type` and `landcover` do, and not a quantity."""
    words = " ".join(tokenize_name(name))
    last_word = words.rpartition(" ")[2]  # it decides between `age_class` and `class_count`
    if _CLASS_NAME_PATTERN.fullmatch(last_word):
        return True
    return bool(_CLASS_NAME_PATTERN.search(words)) and not _QUANTITY_NAME_PATTERN.search(words)


def _fits_count_distribution(values: Array) -> bool:
    """Return whether a G-test accepts a Poisson or negative binomial distribution with the moments of `values`."""
    from scipy import stats

    has_power = len(values) * values.max() >= _MIN_FIT_EVIDENCE
    if values.min() < 0 or values.max() > _MAX_HISTOGRAM_SIZE or not has_power:
        return False
    histogram = np.bincount(values.astype(np.int64))
    mean = values.mean()
    variance = max(values.var(), mean * (1 + 1e-6))
    expected = len(values) * stats.nbinom.pmf(np.arange(len(histogram)), mean**2 / (variance - mean), mean / variance)
    is_observed = histogram > 0
    statistic = 2 * histogram[is_observed] @ np.log(histogram[is_observed] / expected[is_observed].clip(1e-300))
    return bool(stats.chi2.sf(statistic, max(is_observed.sum() - 1, 1)) > _MIN_FIT_PROBABILITY)


def _has_one_peak(distinct_values: Array, counts: Array) -> bool:
    """Return whether a histogram of whole numbers has one peak, and either many values or a long, thin upper tail."""
    offsets = (distinct_values - distinct_values[0]).astype(np.int64)
    if offsets[-1] > _MAX_HISTOGRAM_SIZE or np.median(np.diff(offsets)) > 1:
        return False
    histogram = np.bincount(offsets, counts)[1:]  # the lowest value is skipped, because counts can have excess zeros
    lower_peaks = np.minimum(np.maximum.accumulate(histogram), np.maximum.accumulate(histogram[::-1])[::-1])
    has_valley = (lower_peaks - histogram > _MIN_VALLEY_SIGMAS * np.sqrt(lower_peaks + histogram)).any()
    has_tail = len(counts) >= _MIN_TAILED_VALUE_COUNT and counts[-2:].sum() <= _MAX_TAIL_FRACTION * counts.sum()
    return not has_valley and (has_tail or len(counts) > _MAX_CONSECUTIVE_CODE_COUNT)


def infer_number_kind(name: str, values: Array) -> NumberKind:
    """Return the meaning of `values`, which may contain NaN, from their distribution and from their `name`."""
    values = values[~np.isnan(values)]
    if not len(values) or (values != np.round(values)).any() or np.abs(values).max() > 2**53:
        return NumberKind.QUANTITY
    distinct_values, counts = np.unique(values, return_counts=True)
    if has_class_name(name) and 1 < len(counts) <= min(len(values) - 1, _MAX_NAMED_CODE_COUNT):
        return NumberKind.CLASSES
    if len(values) < _MIN_VALUE_COUNT or len(counts) == 1 or counts.mean() < _MIN_MEAN_REPEATS:
        return NumberKind.QUANTITY
    if len(counts) > _MAX_CODE_COUNT or _QUANTITY_NAME_PATTERN.search(" ".join(tokenize_name(name))):
        return NumberKind.QUANTITY
    if len(counts) == 2:
        return NumberKind.CLASSES
    # The frequencies of classes have neither shape, except by chance, because the order of their codes is arbitrary.
    is_quantity = _has_one_peak(distinct_values, counts) or _fits_count_distribution(values)
    return NumberKind.QUANTITY if is_quantity else NumberKind.AMBIGUOUS
