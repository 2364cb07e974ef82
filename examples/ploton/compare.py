"""Compare this example's results with the paper's, and update the README."""

from pathlib import Path

import farfold as ff
from examples.readme import ComparisonRow, format_numbers, update_readme

COMPARED_RADII_M = [0, 50_000, 100_000]


def build_comparison_rows(example_directory: Path) -> list[ComparisonRow]:
    """Return the rows of the README's table, from the study in `example_directory / "results"`."""
    study = ff.load_study(example_directory / "results")
    scores = study.scores.set_index(["scheme", "model"])
    buffered_r2 = study.curve.set_index(["model", "radius_m"])["pearson_r2"]
    ranges_km = study.table("variograms").groupby(["kind", "variable"])["range_m"].first() / 1000
    cluster_count = study.table("folds")["cluster"].nunique()
    location_rmse_km = study.record["located"]["rmse_m"] / 1000
    accuracy = study.table("map_accuracy").iloc[0]
    map_paths = [example_directory / "results/prediction.tif", example_directory / "data/truth.tif"]
    true_rmse = ff.compare_maps(map_paths, progress=False).pairs["rms_difference"]

    def format_r2(scheme: str) -> str:
        return format_numbers([scores["pearson_r2"][scheme, "forest"]])

    def format_rmse(scheme: str, model: str = "forest") -> str:
        model_scores = scores.loc[scheme, model]
        return f"{model_scores['rmse']:.1f} ({model_scores['rmse_percent']:.0f}%)"

    def format_buffered_r2(model: str) -> str:
        return format_numbers(buffered_r2[model][COMPARED_RADII_M])

    return [
        ComparisonRow("Number of samples", "28,225", f"{study.record['samples']['n']:,}"),
        ComparisonRow("Number of clusters with a diameter of at most 150 km", "44", f"{cluster_count}"),
        ComparisonRow("Random 10-fold: r²", "0.53", format_r2("random")),
        ComparisonRow("Random 10-fold: RMSE in Mg/ha", "56.5 (19%)", format_rmse("random")),
        ComparisonRow("Cluster folds: r²", "0.14", format_r2("cluster")),
        ComparisonRow("Cluster folds: RMSE", "77.5 (26%)", format_rmse("cluster")),
        ComparisonRow("Mean baseline with cluster folds: RMSE", "82 (27.7%)", format_rmse("cluster", "mean")),
        ComparisonRow("r² with buffers of 0, 50 and 100 km", "0.50, about 0.15, about 0", format_buffered_r2("forest")),
        ComparisonRow(
            "r² of the coordinates baseline with the same buffers", "About the same", format_buffered_r2("coordinates")
        ),
        ComparisonRow("Variogram range of biomass", "About 120 km", f"{ranges_km['target', 'agb']:.0f} km"),
        ComparisonRow(
            "Variogram ranges of the predictors",
            "About 250 to 500 km",
            f"Median {ranges_km['predictor'].median():.0f}  km, among those with a range",
        ),
        ComparisonRow(
            "RMSE of the location predicted from the predictors", "About 25 km", f"{location_rmse_km:.0f} km"
        ),
        ComparisonRow(
            "Estimated RMSE of the whole map (90% interval)",
            "Not given",
            "{rmse:.1f} ({rmse_low:.1f} to {rmse_high:.1f})".format(**accuracy),
        ),
        ComparisonRow("True RMSE of the whole map", "Unknown", format_numbers(true_rmse, 1)),
    ]


if __name__ == "__main__":
    directory = Path(__file__).parent
    update_readme(directory, build_comparison_rows(directory))
