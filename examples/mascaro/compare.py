"""Compare this example's results with the paper's, and update the README."""

from pathlib import Path

import farfold as ff
from examples.readme import ComparisonRow, format_numbers, update_readme


def build_comparison_rows(example_directory: Path) -> list[ComparisonRow]:
    """Return the rows of the README's table, from the study in `example_directory / "results"`."""
    study = ff.load_study(example_directory / "results")
    scores = study.table("upscaler_residuals").set_index("model")
    out_of_bag_r2 = study.table("upscaler_out_of_bag").set_index("model")["r2"]
    r2_differences = (out_of_bag_r2 - scores["r2"]).dropna()
    block_biases = study.table("upscaler_block_bias").query("model == 'forest_with_position'")["bias"]
    biased_block_count = (block_biases.abs() > 10).sum()
    return [
        ComparisonRow("RMSE in Mg C/ha", "33.2, 31.6, 26.7", format_numbers(scores["rmse"], 1)),
        ComparisonRow("r² of predicted against observed", "0.37, 0.43, 0.59", format_numbers(scores["pearson_r2"])),
        ComparisonRow("Moran's I of the residuals", "0.1155, 0.1466, 0.1153", format_numbers(scores["morans_i"], 4)),
        ComparisonRow(
            "Excess kurtosis of the net bias per block",
            "Highest with position",
            format_numbers(scores["bias_kurtosis"]),
        ),
        ComparisonRow(
            "Blocks with an absolute net bias above 10, for the forest with position",
            "1 of 36",
            f"{biased_block_count} of {len(block_biases)}",
        ),
        ComparisonRow(
            "Out-of-bag explained variance, compared with that in validation",
            "29% more for both forests",
            f"{format_numbers(100 * r2_differences, 0)} points more",
        ),
    ]


if __name__ == "__main__":
    directory = Path(__file__).parent
    update_readme(directory, build_comparison_rows(directory))
