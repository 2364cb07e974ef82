"""The public names are documented, their examples run, and importing the package stays fast."""

import dataclasses
import doctest
import inspect
import pkgutil
import re
import subprocess
import sys
from importlib import import_module

import pytest

import farfold as ff

MODULE_NAMES = [
    module.name for module in pkgutil.walk_packages(ff.__path__, "farfold.") if "__main__" not in module.name
]
PUBLIC_OBJECTS = {name: getattr(ff, name) for name in ff.__all__ if name != "biomass"}
PUBLIC_OBJECTS |= {f"biomass.{name}": getattr(ff.biomass, name) for name in ff.biomass.__all__}
PUBLIC_FUNCTIONS = [name for name, value in PUBLIC_OBJECTS.items() if inspect.isfunction(value)]


def list_documented_names(docstring, heading):
    """Return the names of the entries in one numpydoc section."""
    section = re.search(rf"^{heading}\n-+\n(.*?)(?=^\w+\n-+$|\Z)", docstring, re.MULTILINE | re.DOTALL)
    entries = re.findall(r"^[\w*][\w*, ]*", section[1] if section else "", re.MULTILINE)
    return {name.strip(" *") for entry in entries for name in entry.split(",")}


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_has_example(name):
    assert ">>> " in inspect.getdoc(PUBLIC_OBJECTS[name])


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_function_docstring_lists_parameters_and_result(name):
    function = PUBLIC_OBJECTS[name]
    docstring = inspect.getdoc(function)
    assert list_documented_names(docstring, "Parameters") == set(inspect.signature(function).parameters)
    assert "\nReturns\n-------\n" in docstring


@pytest.mark.parametrize(
    "name", ["Samples", "ForestRegressor", "ForestClassifier", "BoostingRegressor", "Stratification"]
)
def test_constructor_docstring_lists_parameters(name):
    actual = list_documented_names(inspect.getdoc(PUBLIC_OBJECTS[name]), "Parameters")
    assert actual == set(inspect.signature(PUBLIC_OBJECTS[name]).parameters)


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_result_type_is_importable(name):
    result_type = inspect.signature(PUBLIC_OBJECTS[name]).return_annotation
    is_farfold_class = dataclasses.is_dataclass(result_type) or result_type is ff.Samples
    assert not is_farfold_class or result_type in PUBLIC_OBJECTS.values()


def test_docstring_examples_run(tmp_path, monkeypatch):
    finder = doctest.DocTestFinder()
    runner = doctest.DocTestRunner()
    examples = [test for name in MODULE_NAMES for test in finder.find(import_module(name)) if test.examples]
    for example in examples:
        (tmp_path / example.name).mkdir()
        monkeypatch.chdir(tmp_path / example.name)
        runner.run(example)
    assert len(examples) >= len(PUBLIC_OBJECTS)
    assert runner.failures == 0


def list_imported_modules(code):
    output = subprocess.check_output([sys.executable, "-c", f"import sys; {code}; print(*sys.modules)"], text=True)
    return set(output.split())


def test_command_line_imports_no_heavy_library():
    assert not {"numpy", "pandas", "pydantic"} & list_imported_modules("import farfold.cli")


def test_validate_imports_no_plotting_or_geospatial_library():
    modules = list_imported_modules("import farfold; farfold.validate; farfold.map_accuracy")
    assert not {"matplotlib", "pyproj", "rasterio", "shapely"} & modules
