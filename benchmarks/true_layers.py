"""Print a map's true RMSE inside and outside its area of applicability, and by quintile of its expected error.

usage: python benchmarks/true_layers.py TABLE PREDICTORS.tif TRUTH.tif [--target agb] [--trees 100]
"""

import argparse
import tempfile

import pandas as pd

import farfold as ff


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", help="The table of samples.")
    parser.add_argument("rasters", help="A raster whose bands are the predictors.")
    parser.add_argument("truth", help="A raster of the true target values.")
    parser.add_argument("--target", default="agb", help="The target column.")
    parser.add_argument("--trees", type=int, default=100, help="Trees per forest.")
    options = parser.parse_args()

    samples = ff.read_samples(options.table, target=options.target, rasters=options.rasters)
    with tempfile.TemporaryDirectory() as output_directory:
        maps = ff.predict_map(samples, options.rasters, output_directory, trees=options.trees, progress=False)
        stack = ff.open_stack(maps.files | {"truth": options.truth})
        cells = pd.DataFrame(stack.read().reshape(len(stack.names), -1).T, columns=stack.names)

    cells["squared_error"] = (cells["prediction"] - cells["truth"]) ** 2
    error_quintiles = pd.qcut(cells["expected_error"], 5, duplicates="drop")
    for group_labels in (cells["applicability"], error_quintiles):
        errors = cells.groupby(group_labels).agg(
            cells=("squared_error", "count"), expected=("expected_error", "mean"), mse=("squared_error", "mean")
        )
        errors["rmse"] = errors.pop("mse") ** 0.5
        print(errors.round(1))


if __name__ == "__main__":
    main()
