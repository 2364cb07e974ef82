"""Interpret the metadata that says what a band's values mean: class labels, colour tables and valid ranges."""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from xml.etree import ElementTree

import numpy as np

from farfold.io.nodata import is_nodata_code

Labels = tuple[tuple[float, str], ...]  # (code, label) pairs, sorted by code

CLASS_TAG_PREFIX = "CLASS_"  # farfold's maps store each class label in a band tag named CLASS_<code>.
_STRING_FIELD_TYPE = "2"  # GDAL's GFT_String
_NAME_FIELD_USAGE = "2"  # GDAL's GFU_Name
_MIN_RAMP_STEP_COUNT = 15
_MAX_RAMP_STEP = 16  # the median change between consecutive colours, in the channel that changes most
_CLASS_VALUE_FIELD_USAGE = "5"  # GDAL's GFU_MinMax


def _build_labels(pairs: Iterable[tuple[Any, Any]]) -> Labels:
    """Sort (code, label) pairs and drop those without a label. Return no labels if the pairs are malformed."""
    try:
        return tuple(sorted((float(code), str(label)) for code, label in pairs if label))
    except ValueError:
        return ()


def _parse_numbers(value: Any) -> list[float]:
    """Return the numbers in a CF attribute, which GDAL presents as text such as "{0,100}" or "0, 100"."""
    if isinstance(value, str):
        return [float(number) for number in re.findall(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", value)]
    return [float(number) for number in np.atleast_1d(value)]


def parse_valid_range(attributes: Mapping[Any, Any]) -> tuple[float, float] | None:
    """Return the range in the CF attributes `valid_range`, or `valid_min` and `valid_max`, if they define one."""
    bounds = _parse_numbers(attributes.get("valid_range", ()))
    if len(bounds) != 2:
        low = _parse_numbers(attributes.get("valid_min", ())) or [-np.inf]
        high = _parse_numbers(attributes.get("valid_max", ())) or [np.inf]
        bounds = [low[0], high[0]]
    # Unsigned limits that were stored in a signed type can be in the wrong order.
    return (bounds[0], bounds[1]) if bounds[0] < bounds[1] and np.isfinite(bounds).any() else None


def parse_missing_flags(attributes: Mapping[Any, Any]) -> tuple[float, ...]:
    """Return the CF `flag_values` if they name kinds of missing data: all are fill codes or outside the valid range."""
    flag_values = _parse_numbers(attributes.get("flag_values", ()))
    low, high = parse_valid_range(attributes) or (-np.inf, np.inf)
    is_missing = all(is_nodata_code(value) or not low <= value <= high for value in flag_values)
    return tuple(flag_values) if is_missing else ()


def parse_tag_labels(attributes: Mapping[Any, Any]) -> Labels:
    """Return the labels in farfold's class tags, or else in the CF attributes `flag_values` and `flag_meanings`."""
    class_tags = [
        (key.removeprefix(CLASS_TAG_PREFIX), label)
        for key, label in attributes.items()
        if str(key).startswith(CLASS_TAG_PREFIX)
    ]
    if class_tags:
        return _build_labels(class_tags)
    flag_values = _parse_numbers(attributes.get("flag_values", ()))
    flag_meanings = str(attributes.get("flag_meanings", "")).split()
    return () if parse_missing_flags(attributes) else _build_labels(zip(flag_values, flag_meanings, strict=True))


def is_color_ramp(color_table: Mapping[int, tuple[int, ...]]) -> bool:
    """Return whether a colour table shows a quantity, by many gradual steps, instead of distinguishing classes."""
    colors = np.array([color[:3] for color in color_table.values()])
    _, color_codes, color_counts = np.unique(colors, axis=0, return_inverse=True, return_counts=True)
    is_defined = color_codes != color_counts.argmax()  # unused entries all have one colour
    steps = np.abs(np.diff(colors, axis=0)).max(axis=1)[is_defined[1:] & is_defined[:-1]]
    return len(steps) >= _MIN_RAMP_STEP_COUNT and bool(np.median(steps) <= _MAX_RAMP_STEP)


def _is_code_field(field: ElementTree.Element) -> bool:
    return field.findtext("Usage") == _CLASS_VALUE_FIELD_USAGE or field.findtext("Name", "").lower() in ("value", "id")


def _parse_attribute_table(vrt_band: ElementTree.Element) -> Labels:
    """Return the labels in a raster attribute table.

    The table must have a text field, because some programs attach an attribute table to every integer band.
    """
    fields = vrt_band.findall("GDALRasterAttributeTable/FieldDefn")
    text_indices = [index for index, field in enumerate(fields) if field.findtext("Type") == _STRING_FIELD_TYPE]
    code_indices = [index for index, field in enumerate(fields) if _is_code_field(field)]
    is_continuous = vrt_band.find("GDALRasterAttributeTable[@tableType='athematic']") is not None
    if not text_indices or not code_indices or is_continuous:
        return ()
    text_indices.sort(key=lambda index: fields[index].findtext("Usage") != _NAME_FIELD_USAGE)
    rows = vrt_band.findall("GDALRasterAttributeTable/Row")
    return _build_labels((row[code_indices[0]].text or "", row[text_indices[0]].text) for row in rows)


def parse_vrt_labels(vrt_band: ElementTree.Element) -> Labels:
    """Return the labels in the category names of a VRTRasterBand element, or else in its attribute table."""
    category_names = [category.text for category in vrt_band.findall("CategoryNames/Category")]
    labels = _build_labels(enumerate(category_names)) or _parse_attribute_table(vrt_band)
    # Labels such as "37% tree cover" only spell out a quantity.
    percentage_count = sum(bool(re.search(rf"\b{code:.0f} ?%", label)) for code, label in labels)
    return () if 2 * percentage_count > len(labels) else labels
