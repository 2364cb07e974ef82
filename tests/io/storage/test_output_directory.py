"""A commit replaces only the files that farfold wrote, and resumes after an interruption at any step."""

import json
import multiprocessing
import shutil
import signal
import sys
from pathlib import Path

import fsspec
import pytest
from numpy.testing import assert_array_equal

import farfold as ff
from farfold.execution.destination import claimed
from farfold.io.location import Location
from farfold.io.manifest import RESULTS
from farfold.study import commands
from storage_inputs import (
    FAST_MAP_OPTIONS,
    FAST_OPTIONS,
    commit_files,
    read_files,
    run_cli,
    run_cli_process,
    write_file,
    write_raster,
    write_vrt,
)

OLD_FILES = {"scores.csv": b"old scores", "importance.csv": b"old importance"}
NEW_FILES = {"scores.csv": b"new scores", "figures/folds.svg": b"new figure"}
STUDY_TEXT = '# my notes\n[table]\npath = "plots.csv"\ntarget = "agb"\n[validation]\ntrees = 2\nrepeats = 2\n'


def save(out, fingerprint, files, overwrite=False):
    with claimed(out, overwrite) as output:
        commit_files(output, fingerprint, files)


def read_results(out):
    files = read_files(out)
    del files[RESULTS]
    return files


@pytest.fixture
def samples():
    return ff.read_samples("plots.csv", target="agb", rasters=write_raster("ndvi.tif"))


def test_overwrite_replaces_recorded_files_and_keeps_others(out):
    save(out, "old", OLD_FILES)
    write_file(f"{out}/notes.txt", b"mine")
    save(out, "new", NEW_FILES, overwrite=True)
    assert read_results(out) == NEW_FILES | {"notes.txt": b"mine"}


@pytest.mark.parametrize("name", ["scores.csv", RESULTS])
def test_overwrite_rejects_collision_with_unrecorded_file(out, name):
    write_file(f"{out}/{name}", b"{}")
    with pytest.raises(ff.InputError, match=f"did not write.*{name}"):
        save(out, "new", NEW_FILES, overwrite=True)
    assert read_files(out) == {name: b"{}"}


def test_overwrite_keeps_edited_files(out):
    save(out, "old", OLD_FILES)
    write_file(f"{out}/scores.csv", b"edited scores")
    write_file(f"{out}/importance.csv", b"edited importance")
    save(out, "new", NEW_FILES, overwrite=True)
    files = read_results(out)
    (backup_name,) = (name for name in files if name.endswith(".bak"))
    assert files == NEW_FILES | {backup_name: b"edited scores", "importance.csv": b"edited importance"}


def test_commit_rejects_file_added_during_run(out):
    with (
        pytest.raises(ff.InputError, match=r"scores\.csv"),
        claimed(out, True) as output,
        output.stage(RESULTS) as staging,
    ):
        (staging / RESULTS).write_text('{"study": "new"}')
        (staging / "scores.csv").write_text("new scores")
        write_file(f"{out}/scores.csv", b"mine")
    assert read_files(out) == {"scores.csv": b"mine"}


def test_command_reports_collision_before_running_study(out, monkeypatch):
    monkeypatch.setattr(commands, "run_study", lambda *arguments: pytest.fail("The study was started."))
    write_file(f"{out}/folds.csv", b"mine")
    result = run_cli("validate", "plots.csv", *FAST_OPTIONS, "--out", out, "--overwrite")
    assert result.exit_code == 2
    assert "folds.csv" in result.stderr
    assert read_files(out) == {"folds.csv": b"mine"}


def test_run_keeps_its_study_file():
    Path("study.toml").write_text(STUDY_TEXT)
    assert run_cli("run", "study.toml", "--overwrite").exit_code == 0
    assert Path("study.toml").read_text() == STUDY_TEXT
    assert "study.toml" not in json.loads(Path(RESULTS).read_bytes())["files"]
    assert "finished already" in run_cli("run", "study.toml").stderr


def test_overwrite_keeps_earlier_output_that_is_now_input(out, samples):
    ff.predict_map(samples, "ndvi.tif", out, **FAST_MAP_OPTIONS)
    write_vrt("inner.vrt", "distance.tif")
    write_vrt("ndvi.vrt", "inner.vrt")
    for name in ("inner.vrt", "ndvi.vrt"):
        write_file(f"{out}/{name}", Path(name).read_bytes())
    expected = read_files(out)
    with pytest.raises(ff.InputError, match=r"would replace the input .*distance\.tif"):
        ff.predict_map(samples, f"{out}/ndvi.vrt", out, overwrite=True, **FAST_MAP_OPTIONS)
    assert read_files(out) == expected
    ff.predict_map(samples, f"{out}/ndvi.vrt", out, trees=2, layers=[], overwrite=True)
    assert read_files(out)["distance.tif"] == expected["distance.tif"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_commit_resumes_after_interruption_at_each_step(out, overwrite, monkeypatch):
    remaining_steps = [None]

    def interrupt(method):
        def run_or_fail(location, *arguments):
            if remaining_steps[0] is not None and not location.label.endswith("lock"):
                if remaining_steps[0] == 0:
                    raise ConnectionResetError("Connection reset by peer")
                remaining_steps[0] -= 1
            return method(location, *arguments)

        return run_or_fail

    for name in ("write_bytes", "publish", "remove"):
        monkeypatch.setattr(Location, name, interrupt(getattr(Location, name)))
    # The journal, the old manifest, an obsolete file if there is one, three new files, and the journal again.
    for step in range(7 if overwrite else 6):
        directory = f"{out}/{step}"
        if overwrite:
            save(directory, "old", OLD_FILES)
        remaining_steps[0] = step
        with pytest.raises(ConnectionResetError):
            save(directory, "new", NEW_FILES, overwrite)
        remaining_steps[0] = None
        save(directory, "new", NEW_FILES, overwrite)
        assert read_results(directory) == NEW_FILES


@pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX signals")
def test_command_resumes_after_sigkill_during_commit():
    preamble = """
import os, signal
replace = os.replace
def replace_then_kill(source, destination):
    replace(source, destination)
    if str(destination).endswith(".csv"):
        os.kill(os.getpid(), signal.SIGKILL)
os.replace = replace_then_kill"""
    arguments = ["validate", "plots.csv", *FAST_OPTIONS, "--out", "out"]
    assert run_cli_process(*arguments, preamble=preamble).returncode == -signal.SIGKILL
    assert run_cli(*arguments).exit_code == 0
    assert set(read_results("out")) == set(json.loads(Path("out", RESULTS).read_bytes())["files"])


def test_directory_of_earlier_release_is_recognized():
    shutil.copytree(Path(__file__).parents[2] / "stored/results_1", "out")
    save("out", json.loads(Path("out", RESULTS).read_bytes())["study"], NEW_FILES)
    assert read_results("out") == NEW_FILES


def test_misspelled_bucket_is_not_created(bucket_url):
    result = run_cli("validate", "plots.csv", *FAST_OPTIONS, "--out", f"{bucket_url}-typo/out")
    assert result.exit_code == 2
    assert "bucket" in result.stderr
    assert not fsspec.filesystem("s3").exists(f"{bucket_url}-typo")


def test_directory_markers_are_ignored(bucket_url):
    for key in ("out/", "out/raw/", "out/figures/"):
        fsspec.filesystem("s3").call_s3("put_object", Bucket=bucket_url.removeprefix("s3://"), Key=key, Body=b"")
    save(f"{bucket_url}/out", "new", NEW_FILES)
    assert read_files(f"{bucket_url}/out")["scores.csv"] == NEW_FILES["scores.csv"]


def test_python_writers_accept_urls(bucket_url, samples):
    local_names = set(Path().iterdir())
    report = ff.validate(samples, trees=2, repeats=2, test_points=20, progress=False)
    report.save(f"{bucket_url}/study")
    assert ff.load_study(f"{bucket_url}/study").predictions.equals(report.predictions)
    maps = ff.predict_map(samples, "ndvi.tif", f"{bucket_url}/maps", **FAST_MAP_OPTIONS)
    assert read_files(f"{bucket_url}/maps")["prediction.tif"] == maps.files["prediction"].read_bytes()
    assert f"{bucket_url}/maps" in repr(maps)
    ff.compare_maps([maps, "ndvi.tif"], f"{bucket_url}/comparison")
    assert set(read_files(f"{bucket_url}/comparison")) == {"comparison.json", "differences.tif"}
    ff.area_of_applicability(samples, "ndvi.tif", f"{bucket_url}/area", weights="equal")
    assert "applicability.tif" in read_files(f"{bucket_url}/area")
    derived = ff.derive_layers("ndvi.tif", terrain="ndvi", out=f"{bucket_url}/terrain.tif")
    assert_array_equal(ff.open_stack(f"{bucket_url}/terrain.tif").read(), derived.read()[1:])
    with pytest.raises(ff.InputError, match="exists"):
        ff.derive_layers("ndvi.tif", terrain="ndvi", out=f"{bucket_url}/terrain.tif")
    assert set(Path().iterdir()) == local_names


@pytest.mark.skipif(sys.platform != "linux", reason="requires fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_predict_map_finishes_in_forked_process(samples):
    options = FAST_MAP_OPTIONS | {"workers": 2}
    ff.predict_map(samples, "ndvi.tif", "parent", **options)
    context = multiprocessing.get_context("fork")
    child = context.Process(target=ff.predict_map, args=(samples, "ndvi.tif", "child"), kwargs=options)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
    assert read_files("child") == read_files("parent")


def test_run_removes_only_checkpoints_from_linked_checkpoint_directory():
    write_file("scratch/notes.txt", b"mine")
    write_file(f"scratch/{'0' * 40}", b"checkpoint")
    Path("out").mkdir()
    Path("out/.farfold-checkpoints").symlink_to("../scratch")
    assert run_cli("validate", "plots.csv", *FAST_OPTIONS, "--out", "out").exit_code == 0
    assert read_files("scratch") == {"notes.txt": b"mine"}


@pytest.mark.parametrize(("new_content", "is_moved"), [(b"new map", True), (b"old map", False)])
def test_overwrite_moves_sidecars_only_of_changed_map(out, new_content, is_moved):
    save(out, "old", {"prediction.tif": b"old map"})
    write_file(f"{out}/prediction.tif.ovr", b"overviews")
    save(out, "new", {"prediction.tif": new_content}, overwrite=True)
    (sidecar_name,) = [name for name, content in read_results(out).items() if content == b"overviews"]
    assert sidecar_name.endswith(".bak") == is_moved


def test_validate_reports_maps_that_it_does_not_update(samples, caplog):
    ff.predict_map(samples, "ndvi.tif", "out", **FAST_MAP_OPTIONS)
    assert run_cli("validate", "plots.csv", *FAST_OPTIONS, "--out", "out", "--overwrite").exit_code == 0
    assert "also holds maps of an earlier run" in caplog.text
    assert Path("out/prediction.tif").exists()
