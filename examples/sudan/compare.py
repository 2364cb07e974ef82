"""Compare this example's results with the paper's, and update the README."""

from pathlib import Path

import farfold as ff
from examples.readme import ComparisonRow, format_numbers, update_readme


def _build_model_rows(study: ff.SavedStudy) -> list[ComparisonRow]:
    """Return the rows that compare the three models and their maps."""
    scores = study.scores.query("model in ['forest', 'boosting', 'cart']").set_index("scheme")
    block_scores = scores.loc["block"]
    r2_by_block_size = study.table("block_sizes").query("model == 'forest'").groupby("size_m")["pearson_r2"].mean()
    selection_r2 = study.table("selection_scores").query("model == 'forest'")["pearson_r2"]
    mean_sds = study.table("map_spread").set_index("band")["mean"]
    seed_sds = mean_sds[mean_sds.index.str.startswith("seed_sd")]
    return [
        ComparisonRow("2 km blocks: r² ‡", "0.331, 0.331, 0.202", format_numbers(block_scores["pearson_r2"], 3)),
        ComparisonRow("2 km blocks: RMSE in Mg/ha ‡", "9.40, 9.45, 11.40", format_numbers(block_scores["rmse"])),
        ComparisonRow(
            "Regression slope of predicted on observed values ‡",
            "0.317, 0.428, 0.378",
            format_numbers(block_scores["slope"], 3),
        ),
        ComparisonRow("Random 70/30 split: r² ‡", "0.55, 0.37, 0.24", format_numbers(scores["pearson_r2"]["holdout"])),
        ComparisonRow(
            "r² of the forest with block sizes of 1, 2, 3 and 5 km",
            "Decreases at each step, to 0.298",
            format_numbers(r2_by_block_size, 3),
        ),
        ComparisonRow(
            "r² of the forest with all predictors, the top 15 selected per fold, and the top 15 selected in advance",
            "0.33, 0.33, 0.39",
            format_numbers(selection_r2),
        ),
        ComparisonRow(
            "Pearson correlation between maps: forest–boosting, forest–CART, boosting–CART",
            "0.859, 0.520, 0.357",
            format_numbers(study.table("map_agreement")["pearson"], 3),
        ),
        ComparisonRow("Mean SD of the map between five seeds ‡", "0.28, 1.63, 0", format_numbers(seed_sds)),
        ComparisonRow("Mean SD of the map between the three models", "3.33", format_numbers([mean_sds["sd"]])),
    ]


def _build_source_rows(study: ff.SavedStudy) -> list[ComparisonRow]:
    """Return the rows for the source audit and residual filtering."""
    distributions = study.table("source_distributions").set_index("source")
    scores = study.table("source_scores").query("model != 'source mean'")
    classifier = study.table("source_classifier").iloc[0]
    restricted_r2 = study.table("source_restricted").query("model == 'forest'")["pearson_r2"]

    def format_r2(analysis: str, source: str | None = None) -> str:
        selected_scores = scores[scores["analysis"] == analysis]
        if source:
            selected_scores = selected_scores[selected_scores["source"] == source]
        return format_numbers(selected_scores["pearson_r2"], 3)

    return [
        ComparisonRow(
            "Mean biomass of the plots and of the footprints",
            "8.89, 18.71",
            format_numbers(distributions["mean"][["field", "gedi"]]),
        ),
        ComparisonRow(
            "Kolmogorov–Smirnov D between the two sources",
            "0.53",
            format_numbers([distributions["ks_statistic"]["gedi"]]),
        ),
        ComparisonRow("Merged model's r² within the plots ‡", "0.023, 0.006, 0.001", format_r2("within", "field")),
        ComparisonRow("Merged model's r² within the footprints ‡", "0.276, 0.306, 0.184", format_r2("within", "gedi")),
        ComparisonRow(
            "r² when trained and tested on the plots only ‡", "0.065, 0.004, 0.054", format_r2("separate", "field")
        ),
        ComparisonRow(
            "r² when trained and tested on the footprints only ‡", "0.172, 0.254, 0.059", format_r2("separate", "gedi")
        ),
        ComparisonRow("r² after calibration between the sources ‡", "0.128, 0.101, 0.063", format_r2("calibrated")),
        ComparisonRow(
            "r² of the forest with footprints restricted to 5, 10 and 20 km",
            "0.080, 0.038, 0.008",
            format_numbers(restricted_r2, 3),
        ),
        ComparisonRow(
            "Accuracy of the source classifier, against the majority-class baseline",
            "85% against 56%",
            f"{classifier['accuracy']:.0%} against {classifier['majority_share']:.0%}",
        ),
        ComparisonRow(
            "r² of the forest after residual filtering",
            "0.331, as above",
            format_numbers(study.table("filter_scores")["pearson_r2"][1:2], 3),
        ),
        ComparisonRow(
            "Rows removed by residual filtering",
            "125 of 225",
            f"{len(study.table('filtered_rows'))} of {distributions['n'].sum()}",
        ),
    ]


def build_comparison_rows(example_directory: Path) -> list[ComparisonRow]:
    """Return the rows of the README's table, from the study in `example_directory / "results"`."""
    study = ff.load_study(example_directory / "results")
    return _build_model_rows(study) + _build_source_rows(study)


if __name__ == "__main__":
    directory = Path(__file__).parent
    update_readme(directory, build_comparison_rows(directory))
