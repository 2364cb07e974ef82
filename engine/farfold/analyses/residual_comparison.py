"""Compare the held-out errors of several models: by distance, by block and by their spatial autocorrelation."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from farfold.analyses import scheme_comparison
from farfold.analyses.cross_validation import CrossValidation
from farfold.analyses.protocol import Analysis, Study, StudyResults, stack_tables
from farfold.autocorrelation.default_distances import compute_default_distances
from farfold.autocorrelation.fit import VariogramFit, check_variogram_shape
from farfold.autocorrelation.moran import compute_inverse_distance_morans
from farfold.autocorrelation.variogram import Variogram, compute_bin_edges, compute_variograms
from farfold.errors import InputError
from farfold.evaluation.diagnostics import BlockBias, compute_block_bias, require_regression, score_by_distance
from farfold.evaluation.evaluator import Evaluator
from farfold.evaluation.score_tables import format_score_table
from farfold.execution.context import use_client_argument
from farfold.execution.runner import Runner, choose_runner
from farfold.models.model_factory import BASELINE_NAMES
from farfold.plotting.notebook import NotebookDisplayMixin
from farfold.report.section import Block, FigureBlock, Section, TableBlock, list_section_files
from farfold.space.cells import assign_square_cells, index_occupied_cells
from farfold.space.locations import Locations
from farfold.space.units import Distance, format_distance, parse_distance
from farfold_kernels.arrays import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DISTANCE_BIN_COUNT = 10
_MIN_ROWS_FOR_MORANS_I = 4


@dataclass(frozen=True, eq=False, repr=False)
class ResidualComparison(NotebookDisplayMixin):
    """The result of `compare_residuals`.

    Attributes
    ----------
    summary : DataFrame
        For each model: its scores, the standard deviation and kurtosis of its mean error by block, and the variogram
        range and Moran's I of its residuals.
    by_distance : DataFrame
        The scores by distance to the nearest training sample.
    bias : BlockBias
        The mean error in each block.
    variograms : dict of Variogram
        The variogram of each model's residuals.
    fits : dict of VariogramFit
        The model that was fitted to each variogram.
    run : CrossValidation
        The run whose residuals these are.
    device : str
        The device that the call was allowed to use: "cpu" or "gpu".

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=100).samples
    >>> run = ff.cross_validate(samples, ff.random_folds(samples), ["linear", "cart"], baselines=False, progress=False)
    >>> list(ff.compare_residuals(run, "50km", progress=False).variograms)
    ['linear', 'cart']
    """

    summary: pd.DataFrame
    by_distance: pd.DataFrame
    bias: BlockBias
    variograms: dict[str, Variogram]
    fits: dict[str, VariogramFit]
    run: CrossValidation
    device: str

    def plot(self) -> "Figure":
        """Plot each model's observed against predicted values with the fitted line, and return the figure."""
        from farfold.plotting.residuals import plot_fitted_lines

        return plot_fitted_lines(self.run.samples.target, self.run.predictions, self.summary)

    def plot_spatial(self) -> "Figure":
        """Plot the error by distance to the nearest training sample and the variograms, and return the figure."""
        from farfold.plotting.residuals import plot_spatial_residuals

        curves = {name: (variogram.table, self.fits[name].semivariance) for name, variogram in self.variograms.items()}
        return plot_spatial_residuals(self.run.samples.target, self.by_distance, curves)

    def plot_bias(self) -> "Figure":
        """Plot a map and a histogram of each model's mean error by block, and return the figure."""
        from farfold.plotting.residuals import plot_block_bias

        sample_cells = assign_square_cells(self.run.samples.locations, self.bias.size_m)
        first_samples = np.unique(index_occupied_cells(sample_cells), return_index=True)[1]
        return plot_block_bias(self.run.samples.target, self.bias.table, sample_cells[first_samples], self.bias.size_m)

    def __repr__(self) -> str:
        title = f"Residuals under {self.run.folds!r}, with bias in blocks of {format_distance(self.bias.size_m)}"
        return f"{title}\n{format_score_table(self.summary)}"


def _tabulate_morans_i(locations: Locations, residuals_by_model: dict[str, Array], runner: Runner) -> pd.DataFrame:
    """Return Moran's I by model, for those residuals for which it is defined."""
    varying_residuals = {
        name: residuals
        for name, residuals in residuals_by_model.items()
        if len(residuals) >= _MIN_ROWS_FOR_MORANS_I and np.ptp(residuals)
    }
    tests = []
    if varying_residuals and locations.extent:
        tests = compute_inverse_distance_morans(locations, varying_residuals, runner)
    rows = [(test.name, test.statistic, test.sd, test.p_value) for test in tests]
    return pd.DataFrame(rows, columns=["model", "morans_i", "morans_i_sd", "p_value"]).set_index("model").astype(float)


def _run_residual_comparison(
    run: CrossValidation, block_size_m: float, bin_edges: Array, estimator: str, shape: str, runner: Runner
) -> ResidualComparison:
    """Compare the residuals of the models in `run`. `estimator` and `shape` are those of the variograms."""
    samples = run.samples
    predictions = run.predictions[~run.predictions["model"].isin(BASELINE_NAMES)]
    model_names = list(predictions["model"].unique())
    errors = predictions.assign(error=predictions["predicted"] - predictions["observed"])
    error_matrix = errors.pivot(index="row", columns="model", values="error").reindex(samples.rows)
    test_mask = error_matrix.notna().all(axis=1).to_numpy()
    residuals_by_model = {name: error_matrix[name].to_numpy()[test_mask] for name in model_names}
    locations = samples.take(test_mask).locations

    variogram_list = compute_variograms(locations, residuals_by_model, bin_edges, runner, estimator)
    variograms = {variogram.name: variogram for variogram in variogram_list}
    fits = {name: variogram.fit(shape) for name, variogram in variograms.items()}
    bias = compute_block_bias(samples, predictions, block_size_m)
    bias_summary = bias.summary.set_index("model")
    summary = run.scores.set_index("model").loc[model_names, ["r2", "pearson_r2", "rmse", "slope", "intercept"]]
    summary = summary.assign(
        bias_sd=bias_summary["sd"],
        bias_kurtosis=bias_summary["kurtosis"],
        range_m=np.array([fit.range_m for fit in fits.values()], float),
    )
    return ResidualComparison(
        summary=summary.join(_tabulate_morans_i(locations, residuals_by_model, runner)).reset_index(),
        by_distance=score_by_distance(predictions, _DISTANCE_BIN_COUNT),
        bias=bias,
        variograms=variograms,
        fits=fits,
        run=run,
        device=runner.device,
    )


@use_client_argument
def compare_residuals(
    run: CrossValidation,
    size: Distance | None = None,
    *,
    max_distance: Distance | None = None,
    width: Distance | None = None,
    estimator: str = "matheron",
    shape: str = "exponential",
    device: str = "auto",
    workers: int | None = None,
    client: Any = None,
    progress: bool = True,
) -> ResidualComparison:
    """Compare the spatial pattern of the errors of several models, as Mascaro et al. (2014) did.

    Parameters
    ----------
    run : CrossValidation
        The result of `cross_validate` or `compare_upscalers`, for a numeric target. Its baselines are ignored.
    size : distance, optional
        The side of the blocks in which the mean error is computed. Default: as in `block_folds`.
    max_distance, width : distance, optional
        The maximum distance and the bin width of the variograms. Default: as in `variogram`.
    estimator : {"matheron", "cressie"}, default "matheron"
        The estimator of the semivariance.
    shape : {"exponential", "spherical", "gaussian", "weibull"}, default "exponential"
        The model to fit to each variogram. The paper used "weibull".
    device : {"auto", "cpu", "gpu"}, default "auto"
        The device to compute on.
    workers : int, optional
        The number of threads. Default: one for each core.
    client : dask.distributed.Client, optional
        A cluster to run the tasks on.
    progress : bool, default True
        Whether to show progress on standard error.

    Returns
    -------
    ResidualComparison
        A summary for each model, and the tables behind it.

    Examples
    --------
    >>> import farfold as ff
    >>> samples = ff.demo_landscape(n=100).samples
    >>> run = ff.cross_validate(samples, ff.random_folds(samples), ["linear", "cart"], baselines=False, progress=False)
    >>> ff.compare_residuals(run, "50km", progress=False).summary["model"].tolist()
    ['linear', 'cart']
    """
    if not isinstance(run, CrossValidation):
        raise InputError(f"`run` must be the result of cross_validate or compare_upscalers, not {type(run).__name__}.")
    require_regression(run.samples, "Residuals")
    check_variogram_shape(shape)
    runner = choose_runner(device, workers, progress)
    bin_edges = compute_bin_edges(run.samples.locations, max_distance, width)
    if size is None:
        size_m = compute_default_distances(run.samples, runner).diameter
    else:
        size_m = parse_distance(size, "size", positive=True)
    return _run_residual_comparison(run, size_m, bin_edges, estimator, shape, runner)


def compare_study_residuals(study: Study, run: CrossValidation, size_m: float, runner: Runner) -> ResidualComparison:
    """Compare the residuals in `run` with the variogram settings of `study`, in blocks with the side `size_m`."""
    settings = study.settings
    return _run_residual_comparison(
        run, size_m, study.bin_edges, settings.variogram_estimator, settings.variogram_shape, runner
    )


def build_comparison_section(title: str, comparison: ResidualComparison, prefix: str) -> Section:
    """Return a section with the figures and tables of `comparison`. Their file names start with `prefix`."""
    shape = next(iter(comparison.fits.values())).shape
    size = format_distance(comparison.bias.size_m)
    blocks: list[Block] = [
        TableBlock(comparison.summary.drop(columns=["intercept", "morans_i_sd"])),
        f"The standard deviation (SD) and excess kurtosis of the bias are over blocks of {size}. The variogram range "
        "and Moran's I refer to the residuals. The range is empty if the variogram has none.",
        FigureBlock(
            f"{prefix}_agreement",
            comparison.plot,
            "Observed against predicted for each model",
            f"From {comparison.run.folds!r}. The dashed line is 1:1, and the solid line is the regression of "
            "predicted on observed values.",
        ),
        FigureBlock(
            f"{prefix}_residuals",
            comparison.plot_spatial,
            "Each model's error against distance, and the variogram of its residuals",
            f"Error against the distance to the nearest training sample, and variograms with {shape} fits.",
        ),
        FigureBlock(
            f"{prefix}_bias",
            comparison.plot_bias,
            "Each model's mean error by block",
            f"Mean error in blocks of {size}, with distances from the south-west corner of the samples. Red means "
            "that the predictions are too high.",
        ),
    ]
    variogram_tables = {model: variogram.table for model, variogram in comparison.variograms.items()}
    tables = {
        f"{prefix}_residuals": comparison.summary,
        f"{prefix}_error_by_distance": comparison.by_distance,
        f"{prefix}_block_bias": comparison.bias.table,
        f"{prefix}_variograms": stack_tables(variogram_tables, "model"),
    }
    return Section(title, blocks, tables=tables)


def list_comparison_files(prefix: str) -> list[str]:
    """Return the files of the section that `build_comparison_section` makes with `prefix`."""
    tables = [f"{prefix}_{name}" for name in ("residuals", "error_by_distance", "block_bias", "variograms")]
    return list_section_files(tables, [f"{prefix}_{name}" for name in ("agreement", "residuals", "bias")])


def _run_in_study(results: StudyResults, evaluator: Evaluator) -> dict[str, Any]:
    run = results.schemes[results.design.main_scheme or "cluster"]
    return {
        "residuals": compare_study_residuals(results.study, run, results.design.bias_block_size_m, evaluator.runner)
    }


ANALYSIS = Analysis(
    outputs=("residuals",),
    requires=(scheme_comparison.ANALYSIS,),
    is_enabled=lambda study: len(study.models) > 1 and study.samples.problem.is_regression,
    run=_run_in_study,
    build_section=lambda results: build_comparison_section("Residuals of each model", results.residuals, "model"),
    list_files=lambda study: list_comparison_files("model"),
)
