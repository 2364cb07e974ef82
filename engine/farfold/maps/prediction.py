"""Predict every cell of a raster stack, and write the layers that describe the reliability of the prediction."""

import os
from collections.abc import Iterable
from typing import Any

from farfold.execution.context import use_client_argument
from farfold.execution.destination import claimed
from farfold.execution.runner import choose_runner
from farfold.folds.folds import Folds
from farfold.maps.error_curve import BufferedResult
from farfold.maps.maps import Maps
from farfold.maps.plan import DEFAULT_TEST_POINTS, MapPlan
from farfold.models.model_factory import resolve_models
from farfold.models.strata import Stratification
from farfold.registry import DEFAULT_TREE_COUNT
from farfold.samples.samples import Samples, check_samples


@use_client_argument
def predict_map(
    samples: Samples,
    rasters: Any,
    out: str | os.PathLike[str],
    model: Any = None,
    *,
    layers: Iterable[str] | str | None = None,
    seeds: int = 1,
    all_models: bool = False,
    without: str | None = None,
    upscalers: bool | Stratification = False,
    folds: Folds | None = None,
    weights: Any = None,
    buffered: BufferedResult | None = None,
    test_points: int = DEFAULT_TEST_POINTS,
    trees: int = DEFAULT_TREE_COUNT,
    tile_size: int | None = None,
    overwrite: bool = False,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    client: Any = None,
    progress: bool = True,
) -> Maps:
    """Fit a model on all samples, and write its map as cloud-optimised GeoTIFFs on the grid of the first raster.

    Parameters
    ----------
    samples : Samples
        The samples, with predictors.
    rasters : path or xarray object, or list or dict of those
        A band for each predictor, matched by name. A cell is predicted if it has a value in all of these bands.
    out : path
        The output directory for prediction.tif, the other layers, and maps.json.
    model : estimator, name, or list or dict of those, optional
        The first model makes prediction.tif. With several models, models.tif has a band for each, and ensemble.tif
        has their mean and spread. Default: farfold's random forest.
    layers : str or list of str, optional
        The layers to add, from "distance", "expected_error", "expected_skill", "dissimilarity", "applicability" and
        "density". Default: all except "expected_skill". By default, "expected_error" is added only for farfold's
        forest, for least squares, or with `buffered`, and a layer that cannot be computed is omitted with a note.
    seeds : int, default 1
        If greater than 1, seed_spread.tif has the spread of the first model over this number of fits with different
        seeds. The spread is not prediction error.
    all_models : bool, default False
        Whether seed_spread.tif also has a band for each other model that has a `random_state`.
    without : str, optional
        The name of a model. ensemble.tif then also has the mean and spread without that model.
    upscalers : bool or Stratification, default False
        Whether to write the three models of `compare_upscalers` to upscalers.tif, and their differences to
        upscaler_differences.tif. A Stratification also sets the strata.
    folds : Folds, optional
        The folds that determine the threshold of the area of applicability. Default: kNNDM folds for the rasters.
    weights : "equal", list, dict or Series, optional
        The weights of the predictors in the area of applicability. Default: the first model's importances.
    buffered : result of `map_accuracy`, or of `buffered_loo` with within_range=False, optional
        Held-out predictions of the first model, from which to compute the expected error. Default: buffered
        leave-one-out is run at radii that span the distances from the map's cells to the samples.
    test_points : int, default 500
        The number of samples to test for the expected error, if there is no `buffered`.
    trees : int, default 500
        The number of trees of the models that are selected by name.
    tile_size : int, optional
        The side length of a tile in cells. It affects memory use, but no values. Default: chosen from the rasters.
    overwrite : bool, default False
        Whether to replace the maps of another run in `out`.
    seed : int, default 0
        The seed of the default folds, of the test points, and of models that are selected by name.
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
    Maps
        The files, their totals, and the fitted models.

    Examples
    --------
    >>> import farfold as ff
    >>> import pandas as pd
    >>> from pathlib import Path
    >>> _ = Path("rain.asc").write_text("ncols 2\\nnrows 1\\nxllcorner 0\\nyllcorner 0\\ncellsize 100\\n1.5 3.5\\n")
    >>> plots = pd.DataFrame({"x": [25, 75, 150], "y": 50, "rain": [1.5, 1.5, 3.5], "agb": [2.5, 3.5, 7.0]})
    >>> samples = ff.Samples(plots, target="agb", crs="planar")
    >>> ff.predict_map(samples, "rain.asc", "agb-map", "linear", layers=[]).totals.round(1)
          map  area_ha  mean  total
    0  linear      2.0   5.0   10.0
    """
    runner = choose_runner(device, workers, progress)
    check_samples(samples, with_predictors=True)
    plan = MapPlan.from_options(
        samples,
        rasters,
        resolve_models(model, samples.problem, seed, trees),
        layers=layers,
        seeds=seeds,
        all_models=all_models,
        without=without,
        upscalers=upscalers,
        folds=folds,
        weights=weights,
        buffered=buffered,
        test_points=test_points,
        trees=trees,
        tile_size=tile_size,
        seed=seed,
    )
    with claimed(out, overwrite, plan.input_files) as output:
        plan.validate_output(output)
        return plan.run(output, runner)
