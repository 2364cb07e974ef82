"""Compare the buffer curve that `curve_trees="auto"` estimates with the exact curve of 500 trees.

The standard error (SE) of a score comes from a bootstrap over the test points. For each model and score, the output has
the mean and the RMS of the estimate's difference from the exact curve over all radii and seeds, in units of the exact
curve's SE, and the ratio of the estimate's SE to the exact curve's. The exact curve has noise from its own trees too.

examples:
  python -m benchmarks.curve_estimate plots.csv --target agb
  python -m benchmarks.curve_estimate presence --rows 6000
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import farfold as ff
from benchmarks.landscapes import LANDSCAPES, write_table
from farfold.analyses.buffered_loo import draw_test_design
from farfold.autocorrelation.default_distances import compute_default_distances
from farfold.evaluation.evaluator import Evaluator
from farfold.evaluation.reduced_forests import predict_with_reduced_forests, resolve_reduced_tree_count
from farfold.evaluation.scores import compute_reweighted_scores
from farfold.execution.runner import choose_runner

METRIC_NAMES = ("r2", "rmse", "mae", "accuracy", "kappa", "brier", "auc")
BLOCK_COUNT = 100  # of random test points, which keeps the bootstrap of the AUC fast
DRAW_COUNT = 500
SEED_STEP = 1000  # an estimate uses several consecutive seeds


def read_samples(options):
    if options.table not in LANDSCAPES:
        return ff.read_samples(options.table, target=options.target, x=options.x, y=options.y, crs=options.crs)
    with tempfile.TemporaryDirectory() as directory:
        table = write_table(options.table, options.rows, Path(directory))
        return ff.read_samples(table.path, **table.read_options)


def draw_scores(predictions, correction=None):
    """Return the scores by model, radius and metric. Column 0 weights all points equally, and the others are draws."""
    rng = np.random.default_rng(0)
    point_indices, points = pd.factorize(predictions["row"])
    block_indices = rng.permutation(len(points))[point_indices] % BLOCK_COUNT
    draws = rng.multinomial(BLOCK_COUNT, np.full(BLOCK_COUNT, 1 / BLOCK_COUNT), DRAW_COUNT)
    block_weights = np.vstack([np.ones(BLOCK_COUNT), draws])

    def score_table(table):
        return compute_reweighted_scores(table, ["model", "radius_m"], block_indices, block_weights)

    keys, scores = score_table(predictions)
    scores = {name: values for name, values in scores.items() if name in METRIC_NAMES}
    if correction is not None:
        parts = [score_table(table).scores for table in correction.part_tables]
        for name, values in scores.items():
            scores[name] = correction.correct_scores(name, values, [part[name] for part in parts], keys["model"])
    index = pd.MultiIndex.from_frame(keys[["model", "radius_m"]])
    tables = {name: pd.DataFrame(values, index).drop("mean", level="model") for name, values in scores.items()}
    return pd.concat(tables, names=["score"])


def compare_curves(samples, radius_step, seed_count, workers):
    """Return the bias and the noise of the estimated curve, by model and score."""
    runner = choose_runner("cpu", workers, progress=True)
    radii = compute_default_distances(samples, runner).radii[::radius_step]
    design = draw_test_design(samples, radii, 100, 10, 0, runner, within_range=True)
    splits = design.build_splits(samples, runner)
    evaluator = Evaluator.from_arguments(samples, None, runner, 0, baselines=True)
    tree_count = resolve_reduced_tree_count("auto", samples, evaluator.models)
    if tree_count is None:
        raise SystemExit(f"The curve of {len(samples):,} rows is exact. Use a larger table.")
    exact = draw_scores(evaluator.predict(splits).table)
    exact_variance = exact.iloc[:, 1:].var(axis=1)

    comparisons = []
    for seed_index in range(1, seed_count + 1):
        evaluator = Evaluator.from_arguments(samples, None, runner, SEED_STEP * seed_index, baselines=True)
        groups = (group.build_splits(samples, runner) for group in design.iterate_groups())
        reduced = predict_with_reduced_forests(evaluator, splits, groups, tree_count)
        estimate = draw_scores(reduced.table, reduced.correction)
        difference = estimate[0] - exact[0]
        columns = {"bias": difference, "square": difference**2, "variance": estimate.iloc[:, 1:].var(axis=1)}
        comparisons.append(pd.DataFrame(columns).assign(exact=exact[0], exact_variance=exact_variance))
    means = pd.concat(comparisons).groupby(["model", "score"], sort=False).mean()
    standard_error = np.sqrt(means["exact_variance"])
    columns = {
        "trees": tree_count,
        "exact": means["exact"],
        "SE": standard_error,
        "bias / SE": means["bias"] / standard_error,
        "RMS difference / SE": np.sqrt(means["square"]) / standard_error,
        "SE ratio": np.sqrt(means["variance"]) / standard_error,
    }
    return pd.DataFrame(columns)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", help=f"A file, or a generated table: {', '.join(LANDSCAPES)}.")
    parser.add_argument("--rows", type=int, default=10_000, help="The row count of a generated table.")
    parser.add_argument("--target", default="agb", help="The target column of a file.")
    for name in ("x", "y", "crs"):
        parser.add_argument(f"--{name}", help="As for `farfold validate`.")
    parser.add_argument("--radius-step", type=int, default=5, help="Use every n-th of the 16 default radii.")
    parser.add_argument("--seeds", type=int, default=8, help="The number of estimates.")
    parser.add_argument("--workers", type=int, help="The number of threads.")
    options = parser.parse_args(arguments)
    table = compare_curves(read_samples(options), options.radius_step, options.seeds, options.workers)
    print(table.to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
