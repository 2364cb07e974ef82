"""Factories for small seeded tables and samples, and reference implementations of distances."""

import numpy as np
import pandas as pd

import farfold as ff
from farfold.execution.runner import Runner

CPU_RUNNER = Runner("cpu", 2, False)

TABLE_KINDS = ["plain", "missing", "ties", "categories", "binary", "classes", "outliers", "constants"]

_EARTH_RADIUS_METERS = 6_371_008.8


def make_table(kind="plain", n=300, seed=0):
    """Return `n` rows with coordinates x and y in a 10 km square, a target z, and predictors.

    `kind` selects an edge case:

    - "plain": none; 11 numeric predictors.
    - "missing": missing predictor values.
    - "ties": predictors and target rounded to integers.
    - "categories": two categorical predictors, with 4 and up to 150 categories.
    - "binary", "classes": a target with 2 or 4 classes.
    - "outliers": a target with a large offset and extreme outliers.
    - "constants": constant and nearly identical predictors.
    """
    assert kind in TABLE_KINDS
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.uniform(0, 10_000, (n, 2)).round(-2) + 500_000, columns=["x", "y"])
    for index in range(11):
        trend = np.sin(frame.x / (900 + 300 * index) + index) + np.cos(frame.y / 1500 + index)
        frame[f"p{index}"] = trend + rng.normal(0, 0.3, n)
    target = 3 * frame.p0 + frame.p1**2 + np.sin(frame.x / 400) + rng.normal(0, 0.5, n)
    if kind == "missing":
        for name, missing_fraction in [("p0", 0.2), ("p1", 0.6), ("p2", 0.01), ("p3", 0.97)]:
            frame[name] = frame[name].mask(rng.random(n) < missing_fraction)
        target += 4 * frame.p1.isna()
    if kind == "ties":
        frame.iloc[:, 2:] = frame.iloc[:, 2:].round()
        target = target.round()
    if kind == "categories":
        frame = frame.drop(columns=[f"p{index}" for index in range(3, 11)])
        soil_codes = rng.integers(5, size=n)
        stand_codes = rng.integers(150, size=n)
        frame["soil"] = pd.Categorical(np.where(soil_codes == 0, None, np.array(list("abcde"))[soil_codes]))
        frame["stand"] = pd.Categorical(stand_codes)
        target += 4 * (soil_codes % 2) + 5 * (stand_codes == 70)
    if kind == "constants":
        # Forces nodes to resample predictors, and to narrow the histogram bounds for rows that span few codes.
        constant_columns = {f"c{index}": 1.0 for index in range(7)}
        frame = frame[["x", "y", "p0"]].assign(twin=frame.p0 + 1e-9, **constant_columns)
        frame.loc[: n // 3, ["p0", "twin"]] = frame.p0.median()
    if kind == "outliers":
        target = target + 1e9
        target[rng.choice(n, 3)] = [1e25, -1e14, 1e12]
    if kind == "binary":
        target = target > target.median()
    if kind == "classes":
        target = pd.qcut(target, 4, labels=["oak", "ash", "elm", "yew"]).astype(str)
    return frame.assign(z=target)


def make_samples_from(frame, **options):
    """Return planar Samples with the target z, and every column except x, y, z and the weight as a predictor."""
    predictors = [name for name in frame.columns if name not in ("x", "y", "z", options.get("weight"))]
    outliers = [1e25, 1e30, 1e90]  # these would be rejected as fill codes
    defaults = {"target": "z", "crs": "planar", "predictors": predictors, "real_values": outliers}
    return ff.Samples(frame, **defaults | options)


def make_samples(kind="plain", n=300, seed=0):
    """Return the Samples of `make_table(kind, n, seed)`."""
    return make_samples_from(make_table(kind, n, seed))


def make_stand_table(kind="plain", n=300):
    """Return `make_table(kind, n)` with a predictor `stand`, whose 26 or so compact categories explain much of z."""
    table = make_table(kind, n)
    stand_codes = (table.x // 2100 * 5 + table.y // 2100) % 29
    table["stand"] = pd.Categorical(stand_codes.mask(np.arange(n) % 50 == 0).mask(np.arange(n) == 1, 99))
    return table


def make_weighted_samples(kind="plain", n=300):
    """Return the Samples of `make_table(kind, n)` with skewed weights, which are 0 in places and high in the west."""
    table = make_table(kind, n)
    weights = np.random.default_rng(n).lognormal(0, 1.5, n).round(1) * np.where(table.x < 502_000, 20, 1)
    return make_samples_from(table.assign(w=weights), weight="w")


def make_samples_at(x, y, z=None, crs="planar"):
    """Return Samples at the coordinates `x` and `y`, with the target `z` and one predictor, p."""
    row_indices = np.arange(np.broadcast(x, y).size)
    frame = pd.DataFrame({"x": x, "y": y, "z": row_indices**2 if z is None else z, "p": row_indices % 7})
    return make_samples_from(frame, crs=crs)


def make_forest(samples, trees=5, **options):
    """Return an unfitted forest for the problem type of `samples`."""
    forest_class = ff.ForestRegressor if samples.task == "regression" else ff.ForestClassifier
    return forest_class(trees, **options)


def compute_distance_matrix(x, y, spherical=False):
    """Compute the (n, n) distances in metres: Euclidean, or great-circle by Vincenty's formula if `spherical`."""
    x = np.asarray(x, float)
    y = np.asarray(y, float)
    if not spherical:
        return np.sqrt((x[:, None] - x) ** 2 + (y[:, None] - y) ** 2)
    delta_lon = np.radians(x[:, None] - x)
    start_lat = np.radians(y)[:, None]
    end_lat = np.radians(y)
    sin_angle = np.hypot(
        np.cos(end_lat) * np.sin(delta_lon),
        np.cos(start_lat) * np.sin(end_lat) - np.sin(start_lat) * np.cos(end_lat) * np.cos(delta_lon),
    )
    cos_angle = np.sin(start_lat) * np.sin(end_lat) + np.cos(start_lat) * np.cos(end_lat) * np.cos(delta_lon)
    return _EARTH_RADIUS_METERS * np.arctan2(sin_angle, cos_angle)


def compute_sample_distances(samples):
    """Compute the (n, n) distances in metres between `samples`."""
    return compute_distance_matrix(samples.locations.x, samples.locations.y, samples.locations.is_spherical)


def make_plot_table(row_count=150, seed=0):
    """Return plots within one degree of longitude and latitude, whose `agb` follows `ndvi`."""
    rng = np.random.default_rng([seed, 1])  # a column that a test draws with `seed` must not copy the longitudes
    table = pd.DataFrame({"lon": rng.uniform(-60, -59, row_count), "lat": rng.uniform(-11, -10, row_count)})
    table["ndvi"] = rng.normal(size=row_count)
    table["agb"] = 150 + 25 * table["ndvi"] + rng.normal(0, 10, row_count)
    return table
