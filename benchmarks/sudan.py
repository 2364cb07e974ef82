"""Run the source audit of the Sudan study on synthetic landscapes, and report how often it detects an inflated R².

usage: python -m benchmarks.sudan [--draws 100] [--spread 0.5] [--cases 1 2 3]
"""

import argparse
from typing import NamedTuple

import pandas as pd

import farfold as ff
from examples.sudan.landscape import landscape


class Scenario(NamedTuple):
    description: str
    mean_ratio: float  # the footprints' mean biomass divided by the plots'
    true_r2: float  # within each source


SCENARIOS = {
    1: Scenario("twice the biomass, no skill within sources", mean_ratio=2, true_r2=0.0),
    2: Scenario("equal biomass, no skill", mean_ratio=1, true_r2=0.0),
    3: Scenario("twice the biomass, true R² of 0.5 within sources", mean_ratio=2, true_r2=0.5),
}


def compute_mean_summary(scenario, draw_count, relative_sd):
    """Audit `draw_count` landscapes, and return the mean of each summary column and of the classifier's accuracy."""
    summaries = []
    for seed in range(draw_count):
        samples = landscape(seed, scenario.mean_ratio, scenario.true_r2, relative_sd)
        audit = ff.audit_sources(samples, distances="20km", seed=seed, progress=False)
        summaries.append(audit.summary.drop(columns="model").assign(classifier=audit.classifier["accuracy"]))
    return pd.concat(summaries).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--draws", type=int, default=100, help="Landscapes per scenario.")
    parser.add_argument("--spread", type=float, default=0.5, help="Each source's standard deviation over its mean.")
    parser.add_argument("--cases", type=int, nargs="+", choices=SCENARIOS, default=list(SCENARIOS), help="Scenarios.")
    options = parser.parse_args()

    print(f"{options.draws} draws per scenario. Each source's standard deviation is {options.spread:.0%} of its mean.")
    for scenario_number in options.cases:
        scenario = SCENARIOS[scenario_number]
        means = compute_mean_summary(scenario, options.draws, options.spread)
        formatted_means = ", ".join(f"{column} {value:z.2f}" for column, value in means.drop("inflated").items())
        print(f"{scenario.description}: inflated in {means['inflated']:.0%}. Means: {formatted_means}", flush=True)


if __name__ == "__main__":
    main()
