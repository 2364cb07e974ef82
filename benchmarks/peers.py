"""Peers that several cases share: scikit-learn-intelex's forest, and R."""

import shutil
import subprocess

from benchmarks.case import PeerUnavailableError, TimedCall

INTELEX_LABEL = "scikit-learn-intelex"
MAX_TIMED_FITS = 12


def get_core_count():
    """Return the number of usable CPU cores. joblib is imported here so that the cold-start time includes it."""
    from joblib import cpu_count

    return cpu_count()


def build_forest_options(context, predictor_count=None):
    """Return the scikit-learn parameters that match farfold's forest.

    `max_features` is the same. Four distinct rows correspond to about five bootstrap draws, farfold's node size.
    """
    predictor_count = predictor_count or len(context.samples.predictors)
    is_classification = context.table.is_classification
    return {
        "max_features": max(1, int(predictor_count**0.5) if is_classification else predictor_count // 3),
        "min_samples_split": 2 if is_classification else 4,
        "n_estimators": context.tree_count,
        "n_jobs": get_core_count(),
        "random_state": 0,
    }


def make_intelex_forest(context, predictor_count=None):
    """Return an unfitted scikit-learn-intelex forest that matches farfold's."""
    from sklearnex.ensemble import RandomForestClassifier, RandomForestRegressor

    forest_class = RandomForestClassifier if context.table.is_classification else RandomForestRegressor
    return forest_class(**build_forest_options(context, predictor_count))


def make_refit_call(context, splits, total_fit_count=None, label=INTELEX_LABEL):
    """Return a call that fits the peer's forest to each (train, test) split and predicts the test rows.

    The call runs enough splits to total ten times `peer_row_count` rows: at least 1, and at most `MAX_TIMED_FITS`.
    Its time is scaled to `total_fit_count` fits, or to all `splits` by default.
    """
    X, y = context.arrays
    forest = make_intelex_forest(context)
    splits = list(splits)
    timed_splits = splits[: max(1, min(MAX_TIMED_FITS, 10 * context.peer_row_count // len(X)))]

    def run_peer():
        return [forest.fit(X[train], y[train]).predict(X[test]) for train, test in timed_splits]

    return TimedCall(label, run_peer, work_fraction=len(timed_splits) / (total_fit_count or len(splits)))


def make_buffered_refit_call(context, test_rows, radii_m):
    """Return a call that predicts each of `test_rows` with a forest fitted to the rows outside its radius."""
    import numpy as np

    locations = context.samples.locations
    selected = np.random.default_rng(0).permutation(len(test_rows))[:MAX_TIMED_FITS]
    selected_rows = np.asarray(test_rows)[selected]
    selected_radii = np.nan_to_num(np.asarray(radii_m))[selected]
    splits = []
    for row, radius in zip(selected_rows, selected_radii, strict=True):
        is_withheld = locations.compute_distances(locations.points, locations.points[row]) <= radius
        splits.append((np.flatnonzero(~is_withheld), [row]))
    return make_refit_call(context, splits, total_fit_count=len(test_rows))


def make_r_call(context, label, frame, code, work_fraction=1.0, setup_code=""):
    """Return a call that evaluates `code` in an R process, which has read `frame` as `d` and run `setup_code`."""
    if not shutil.which("R"):
        raise PeerUnavailableError("R is not on the PATH")
    csv_path = context.make_temporary_path("d.csv")
    frame.to_csv(csv_path, index=False)
    process = context.exit_stack.enter_context(
        subprocess.Popen(
            ["R", "--no-echo", "--vanilla"],
            cwd=csv_path.parent,
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
    )

    def evaluate_code(expression):
        print(f"invisible({{{expression}}}); cat('done\\n'); flush(stdout())", file=process.stdin, flush=True)
        # The membership test reads lines until the marker, or until end of file if R exits on an error.
        if "done\n" not in process.stdout:
            raise PeerUnavailableError(f"R failed to evaluate: {expression}")

    evaluate_code(f"d <- read.csv('d.csv'); {setup_code}")
    return TimedCall(label, lambda: evaluate_code(code), work_fraction, process.pid)
