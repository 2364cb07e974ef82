"""A study's fingerprint is stored in results.json, so it must equal the one that earlier releases computed."""

import numpy as np
import pandas as pd
import pytest

import farfold as ff
import tables

CUSTOM_OPTIONS = {
    "model": ["forest", "strata"],
    "strata": {"a": 2},
    "radii": [0, 1000],
    "diameter": 3000,
    "folds": "block:2km",
    "k": 3,
    "importance": True,
    "directions": [0, 90],
    "seed": 1,
}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "16dd0031f8fb63e6e8c7ded84d9ebdce7f3e1f741dc3e9547e9be0bd40163ec7"),
        (CUSTOM_OPTIONS, "6b1f5fc465519da3973e5fc0e310abfee86b8f5f9a7a900617a4e1df95e122c9"),
    ],
)
def test_fingerprint_equals_release_0_2_0(options, expected):
    index = np.arange(40)
    coordinates = {"x": index % 8 * 1000.0, "y": index // 8 * 1000.0}
    table = pd.DataFrame(coordinates | {"a": index % 7 * 1.0, "b": index % 3 * 1.0, "z": index % 5 + index / 8})
    samples = ff.Samples(table, target="z", crs="planar", predictors=["a", "b"])
    assert ff.validate(samples, trees=2, test_points=5, repeats=2, **options).fingerprint == expected


def test_fingerprint_depends_on_sample_weights_and_class_weight():
    table = tables.make_table("binary", n=40)
    fingerprints = set()
    for first_weight, class_weight in [(1, None), (2, None), (2, "balanced")]:
        samples = tables.make_samples_from(table.assign(w=[first_weight] + [1] * 39), weight="w")
        model = ff.ForestClassifier(2, class_weight=class_weight)
        fingerprints.add(ff.validate(samples, model=model, trees=2, test_points=5, repeats=2).fingerprint)
    assert len(fingerprints) == 3
