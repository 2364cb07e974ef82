"""Tests of the fingerprints in maps.json and comparison.json.

The expected digests were recorded with farfold 0.2.0. If one changes, existing output directories are not recognised.
"""

import json
from dataclasses import replace

import pandas as pd
import pytest
import rasterio

import farfold as ff


@pytest.fixture
def raster(tmp_path):
    """Return a text raster, whose bytes do not depend on the GDAL version or the platform."""
    path = tmp_path / "rain.asc"
    path.write_bytes(b"ncols 4\nnrows 1\nxllcorner 0\nyllcorner 0\ncellsize 100\n1.5 2.5 3.5 5.5\n")
    return path


@pytest.fixture
def samples():
    table = pd.DataFrame({"x": [50, 150, 250, 350], "y": 50, "rain": [1.5, 2.5, 3.5, 5.5], "agb": [2.5, 4.5, 7.5, 9.5]})
    return ff.Samples(table, target="agb", crs="planar")


def read_fingerprint(manifest_path):
    return json.loads(manifest_path.read_text())["study"]


def test_map_fingerprint_equals_recorded_value(samples, raster, tmp_path):
    ff.predict_map(
        samples,
        raster,
        tmp_path / "out",
        ["forest", "cart"],
        layers="distance,applicability",
        seeds=2,
        all_models=True,
        without="cart",
        folds=ff.buffer_folds(samples, 0),
        weights="equal",
        trees=2,
    )
    expected = "d3242b6ea25d22afb8f11b3d27df299bce767d80a37ebdf62df325815009b654"
    assert read_fingerprint(tmp_path / "out/maps.json") == expected


def test_applicability_fingerprint_equals_recorded_value(samples, raster, tmp_path):
    ff.area_of_applicability(samples, raster, tmp_path / "out", folds=ff.buffer_folds(samples, 0), weights="equal")
    expected = "350e9b7bd8dbbedb240c5492eb82ed3fae2aef466b96b3b1fa3f19c66d11579b"
    assert read_fingerprint(tmp_path / "out/maps.json") == expected


def test_comparison_fingerprint_equals_recorded_value(raster, tmp_path):
    ff.compare_maps({"first": raster, "second": raster}, tmp_path / "out", applicability=raster)
    expected = "db2cbd4ed77dc5b7b14ef608401ea3b675c624cc13450182823f649b136906a0"
    assert read_fingerprint(tmp_path / "out/comparison.json") == expected


def test_map_fingerprint_depends_on_buffered_predictions_and_not_on_repr(samples, raster, tmp_path, monkeypatch):
    def run_map(buffered):
        ff.predict_map(samples, raster, tmp_path / "out", "linear", layers="expected_error", buffered=buffered)

    buffered = ff.buffered_loo(samples, [0, 100], model="linear", within_range=False, baselines=False)
    run_map(buffered)
    monkeypatch.setattr(ff.BufferedLOO, "__repr__", lambda _: "other wording")
    run_map(buffered)
    perturbed_predictions = buffered.predictions.assign(predicted=buffered.predictions["predicted"] + 1e-9)
    with pytest.raises(ff.InputError, match="other data or settings"):
        run_map(replace(buffered, predictions=perturbed_predictions))


def test_map_values_and_fingerprint_depend_on_sample_weights(samples, raster, tmp_path):
    fingerprints = set()
    for index, agb in enumerate(samples.y[:2]):
        weighted_samples = ff.Samples(
            samples.to_frame().assign(w=1.0 * (samples.y == agb)), target="agb", crs="planar", weight="w"
        )
        out = tmp_path / str(index)
        ff.predict_map(weighted_samples, raster, out, layers="distance", trees=2)
        fingerprints.add(read_fingerprint(out / "maps.json"))
        with rasterio.open(out / "prediction.tif") as prediction:
            assert prediction.read(1).tolist() == [[agb] * 4]
    assert len(fingerprints) == 2
