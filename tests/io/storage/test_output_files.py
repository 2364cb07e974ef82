"""The names that are checked before a study runs cover every file that it writes."""

import json
from pathlib import Path

import numpy as np
import pytest

from farfold.study import output_files
from storage_inputs import make_plot_table, run_cli, write_raster

STUDY_TEXT = """out = "out"
[table]
path = "plots.csv"
target = "agb"
source = "survey"
rasters = ["ndvi.tif", "height.tif"]
[validation]
trees = 2
k = 2
repeats = 2
test_points = 10
model = ["forest", "cart"]
"""
REGRESSION_OPTIONS = """directions = [0]
block_sizes = "10km"
importance = true
select = "top"
all_models = true
filter_residuals = true
[map]
seeds = 2
upscalers = "10km"
"""


@pytest.mark.parametrize("is_classification", [False, True])
def test_list_output_files_covers_written_files(is_classification, monkeypatch):
    table = make_plot_table().drop(columns="ndvi").assign(survey=["field", "lidar"] * 40)
    if is_classification:
        table["agb"] = np.where(table["agb"] > 100, "high", "low")
    table.to_csv("plots.csv", index=False)
    write_raster("ndvi.tif")
    write_raster("height.tif", np.random.default_rng(1).random((30, 30)))
    Path("study.toml").write_text(STUDY_TEXT if is_classification else STUDY_TEXT + REGRESSION_OPTIONS)
    list_output_files = output_files.list_output_files
    listed_names = []

    def record_names(study):
        listed_names.extend(list_output_files(study))
        return list(listed_names)

    monkeypatch.setattr(output_files, "list_output_files", record_names)
    assert run_cli("run", "study.toml").exit_code == 0
    assert set(json.loads(Path("out/results.json").read_bytes())["files"]) - set(listed_names) == {"study.toml"}
