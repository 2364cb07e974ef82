"""Measure the bias of each estimator of a map's RMSE, over repeated samples from a map whose true values are known.

usage: python benchmarks/known_truth.py [PREDICTORS.tif TRUTH.tif] [--samples 500] [--draws 100] [--trees 48]
                                       [--classes 0.25 0.5 0.75]

Without rasters, the map is a synthetic landscape. Each output line covers one sampling design, and gives each
estimator's mean relative error with its standard error. `--classes` bins the true values into classes at the given
quantiles. The estimated quantity is then the misclassification rate.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from joblib import cpu_count
from scipy.spatial import KDTree
from sklearn.cluster import MiniBatchKMeans

import farfold as ff

SAMPLING_DESIGNS = ["random", "zones", "discs"]
EVALUATION_CELL_COUNT = 5000  # in the domain, and in the test set


def read_cells(predictor_path, truth_path):
    """Return the predictors, `truth`, `x` and `y` of each raster cell that has no missing value."""
    stack = ff.open_stack([predictor_path, truth_path])
    values = stack.read()
    x, y = np.broadcast_arrays(*stack.grid.compute_cell_centers(stack.grid.full_window))
    is_valid = ~np.isnan(values).any(axis=0)
    cells = pd.DataFrame(values[:, is_valid].T, columns=[*stack.names[:-1], "truth"])
    return cells.assign(x=x[is_valid], y=y[is_valid])


def simulate_cells():
    """Return the 2 km cells of a 1,000 km square.

    The true value is a nonlinear function of three predictors with an interaction, plus noise whose variance
    varies by region.
    """
    rng = np.random.default_rng(11)
    points_km = np.mgrid[0:1000:2, 0:1000:2].reshape(2, -1).T
    cell_count = len(points_km)

    def simulate_field(range_km):
        frequencies = rng.normal(size=(100, 2)) * 3 / (range_km * np.abs(rng.normal(size=(100, 1))))
        waves = (np.cos(points_km @ frequency + rng.uniform(0, 2 * np.pi)) for frequency in frequencies)
        return sum(waves) / np.sqrt(50)

    predictors = {
        f"p{index}": simulate_field(range_km) + rng.normal(0, 0.2, cell_count)
        for index, range_km in enumerate(np.geomspace(20, 800, 10))
    }
    interaction = 0.7 * predictors["p8"] * (predictors["p1"] > 0)
    signal = predictors["p1"] + 2 * np.tanh(predictors["p5"]) + interaction + 0.8 * simulate_field(150)
    truth = signal + rng.normal(size=cell_count) * 0.6 * np.exp(0.3 * simulate_field(300))
    return pd.DataFrame(predictors).assign(truth=truth, x=points_km[:, 0] * 1000.0, y=points_km[:, 1] * 1000.0)


class Replicate(NamedTuple):
    """One random draw from the population."""

    samples: ff.Samples
    domain: ff.Domain
    test_cells: pd.DataFrame


class Population:
    """All cells of the map, with the spatial indexes that the sampling designs use."""

    def __init__(self, cells):
        self.cells = cells
        self.points = cells[["x", "y"]].to_numpy()
        self.zone_labels = MiniBatchKMeans(100, n_init=1, random_state=0).fit_predict(self.points)
        self.kd_tree = KDTree(self.points)

    def draw_replicate(self, design, sample_count, rng):
        """Draw samples from the whole map, from 20 of its 100 zones, or from 10 discs with a radius of 30 km."""
        cell_count = len(self.points)
        if design == "random":
            clusters = [np.arange(cell_count)]
        elif design == "zones":
            clusters = [np.flatnonzero(self.zone_labels == zone) for zone in rng.choice(100, 20, replace=False)]
        else:
            discs = self.kd_tree.query_ball_point(self.points[rng.integers(cell_count, size=40)], 30_000)
            clusters = [disc for disc in discs if len(disc) >= sample_count // 10][:10]
        samples_per_cluster = sample_count // len(clusters)
        sample_rows = np.concatenate([rng.choice(cluster, samples_per_cluster, replace=False) for cluster in clusters])
        samples = ff.Samples(self.cells.iloc[sample_rows], target="truth", crs="planar")
        domain_rows, test_rows = rng.choice(cell_count, (2, EVALUATION_CELL_COUNT), replace=False)
        domain = ff.read_domain(self.cells.iloc[domain_rows].drop(columns="truth"), samples)
        return Replicate(samples, domain, self.cells.iloc[test_rows])


def get_error(scores, suffix=""):
    """Return the RMSE or the misclassification rate. The suffix `_low` or `_high` selects a bound of the score."""
    return scores[f"rmse{suffix}"][0] if "rmse" in scores else 1 - scores[f"accuracy{suffix}"][0]


def compute_true_error(forest, samples, test_cells):
    """Fit `forest` to all samples, and return its RMSE or misclassification rate on `test_cells`."""
    predictions = forest.fit(*samples.to_xy()).predict(test_cells[samples.predictors])
    if samples.classes is None:
        return np.sqrt(np.mean((predictions - test_cells.truth) ** 2))
    return np.mean(predictions != test_cells.truth)


def evaluate_replicate(population, design, options, seed):
    """Return each estimator's relative error on one replicate, and statistics of `map_accuracy` and its interval."""
    samples, domain, test_cells = population.draw_replicate(design, options.samples, np.random.default_rng(seed))
    forest_class = ff.ForestClassifier if options.classes else ff.ForestRegressor
    forest = forest_class(options.trees, workers=1)
    runner_options = {"workers": 1, "progress": False}  # the replicates already run in parallel
    fold_schemes = {
        "random 10-fold": ff.random_folds(samples, seed=seed),
        "350 km clusters": ff.cluster_folds(samples, "350km"),
        "kNNDM": ff.knndm_folds(samples, domain, seed=seed, **runner_options),
    }
    estimates = {
        name: get_error(ff.cross_validate(samples, folds, forest, baselines=False, **runner_options).scores)
        for name, folds in fold_schemes.items()
    }
    accuracy = ff.map_accuracy(samples, domain, forest, seed=seed, **runner_options)
    estimates["NNDM"] = get_error(accuracy.nndm)
    estimates["map_accuracy"] = get_error(accuracy.scores)
    lower_bound, upper_bound = sorted(get_error(accuracy.scores, suffix) for suffix in ("_low", "_high"))

    true_error = compute_true_error(forest, samples, test_cells)
    statistics = {name: estimate / true_error - 1 for name, estimate in estimates.items()}
    statistics["absolute error"] = abs(statistics["map_accuracy"])
    statistics["interval coverage"] = float(lower_bound <= true_error <= upper_bound)
    statistics["interval width"] = (upper_bound - lower_bound) / estimates["map_accuracy"]
    if options.classes:
        statistics["true misclassification rate"] = true_error
    return statistics


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rasters", nargs="*", help="A raster of predictors, and a raster of true values.")
    parser.add_argument("--samples", type=int, default=500, help="Samples per draw.")
    parser.add_argument("--draws", type=int, default=100, help="Draws per sampling design.")
    parser.add_argument("--trees", type=int, default=48, help="Trees per forest.")
    parser.add_argument("--first-seed", type=int, default=0, help="The seed of the first draw.")
    parser.add_argument("--designs", nargs="+", choices=SAMPLING_DESIGNS, default=SAMPLING_DESIGNS)
    parser.add_argument("--classes", nargs="+", type=float, help="Quantiles at which to bin the true values.")
    options = parser.parse_args()

    cells = read_cells(*options.rasters) if options.rasters else simulate_cells()
    if options.classes:
        class_edges = cells.truth.quantile(sorted(options.classes))
        cells["truth"] = np.char.add("class ", np.searchsorted(class_edges, cells.truth).astype(str))
    population = Population(cells)
    seeds = range(options.first_seed, options.first_seed + options.draws)
    for design in options.designs:
        with ThreadPoolExecutor(cpu_count()) as pool:
            percentages = 100 * pd.DataFrame(pool.map(partial(evaluate_replicate, population, design, options), seeds))
        fields = [f"{name} {column.mean():+.1f}% ({column.sem():.1f})" for name, column in percentages.items()]
        print(" | ".join([design, *fields]), flush=True)


if __name__ == "__main__":
    main()
