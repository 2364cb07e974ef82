"""Every option of a study, declared once.

The command line, study.toml and the keywords of `validate` are all generated from these fields. This module imports
no third-party library at the top, because `--help` needs it.

The order of the fields in `ValidationSettings` is part of a study's fingerprint: insert new fields, but do not
reorder existing ones.
"""

from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from difflib import get_close_matches
from typing import Any, ClassVar, NamedTuple, Self

from farfold.errors import InputError
from farfold.registry import DEFAULT_TREE_COUNT, FOLD_SCHEMES, NAMED_MODELS

RUNTIME_SETTINGS = ("device", "workers", "processes", "scheduler")  # these do not affect results
MAX_DIRECTIONS = 12

type Distance = float | str
type Distances = list[float | str] | str


class Option(NamedTuple):
    """The metadata of one settings field."""

    help: str  # other options are written as `name`, which the command line shows as --name
    metavar: str | None
    parse: Callable[[list[str]], Any] | None  # makes the option repeatable, and converts its command-line values


def declare_option(
    help: str,
    default: Any = None,
    *,
    metavar: str | None = None,
    parse: Callable[[list[str]], Any] | None = None,
) -> Any:
    """Return a dataclass field for one option. A `default` of `MISSING` makes it required."""
    metadata = {"option": Option(help, metavar, parse)}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def format_flag(name: str) -> str:
    """Return the command-line spelling of an option, such as --na-values for `na_values`."""
    return "--" + name.replace("_", "-")


def join_values(values: list[str]) -> str:
    """Join repeated values with commas.

    Splitting is deferred to `read_samples`, which knows whether a comma is part of a column name.
    """
    return ",".join(values)


def split_names(values: list[str]) -> list[str]:
    """Split each of `values` at commas, and return the names that are not empty."""
    return [name.strip() for name in join_values(values).split(",") if name.strip()]


def parse_assignments(values: list[str]) -> dict[str, str]:
    """Convert values of the form NAME=TEXT to a dict. A value without "=" is both the name and the text."""
    return {value.partition("=")[0]: value.split("=", 1)[-1] for value in values}


def parse_strata(values: list[str]) -> dict[str, int | str | list[str]]:
    """Convert values of the form COLUMN=BINS, where BINS is a count, a list of edges or "classes"."""
    bins_by_column: dict[str, int | str | list[str]] = {}
    for column, text in parse_assignments(values).items():
        text = text.strip()
        if text.isdecimal():
            bins_by_column[column] = int(text)
        elif text == "classes":
            bins_by_column[column] = text
        else:
            bins_by_column[column] = split_names([text])
    return bins_by_column


def _format_scheme_names() -> str:
    names = []
    for name, scheme in FOLD_SCHEMES.items():
        if scheme.argument is None:
            names.append(name)
        elif scheme.requires_argument:
            names.append(f"{name}:{scheme.argument}")
        else:
            names.append(f"{name}[:{scheme.argument}]")
    return ", ".join(names)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """One section of study.toml. Only names and types are checked here; the code that uses a value checks it."""

    __pydantic_config__: ClassVar = {"extra": "forbid", "protected_namespaces": ()}

    @classmethod
    def from_values(cls, values: dict[str, Any], section: str = "") -> Self:
        """Validate `values`, and return the settings. Messages show the keys with the prefix `section`."""
        from pydantic import TypeAdapter, ValidationError

        values = dict(values)
        for declaration in fields(cls):
            is_name_list = declaration.type in (list[str], list[str] | None)
            if is_name_list and isinstance(values.get(declaration.name), str):
                values[declaration.name] = [values[declaration.name]]
        try:
            return TypeAdapter(cls).validate_python(values)
        except ValidationError as error:
            details = error.errors()[0]
        key = f"{section}.{details['loc'][0]}" if section else str(details["loc"][0])
        if details["type"] == "unexpected_keyword_argument":
            matches = get_close_matches(str(details["loc"][0]), cls.get_defaults(), n=1, cutoff=0.8)
            remedy = f"Did you mean {matches[0]!r}?" if matches else "Check its spelling and its section."
            raise InputError(f"There is no setting {key!r}. {remedy}")
        if details["type"] == "missing":
            raise InputError(f"The setting {key!r} is missing. Add it.")
        raise InputError(f"`{key}` is {details['input']!r}, which is invalid. {details['msg']}.")

    @classmethod
    def get_defaults(cls) -> dict[str, Any]:
        """Return the default of each field, or `MISSING` if the field is required."""
        return {
            declaration.name: declaration.default
            if declaration.default_factory is MISSING
            else declaration.default_factory()
            for declaration in fields(cls)
        }

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that are not None, as study.toml stores them."""
        values = {declaration.name: getattr(self, declaration.name) for declaration in fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    def get_changed_values(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, in the order of their declaration."""
        defaults = self.get_defaults()
        return {name: getattr(self, name) for name, default in defaults.items() if getattr(self, name) != default}


@dataclass(frozen=True, kw_only=True)
class TableSettings(Settings):
    """The [table] section: the arguments of `read_samples`."""

    path: str = declare_option("Path or URL of the table, or of a raster of the target.", MISSING)
    target: str = declare_option("Column with the observed values.", MISSING, metavar="COLUMN")
    sheet: str | None = declare_option(
        "Sheet or layer to read. Needed only if several contain the target.", metavar="NAME"
    )
    x: str | None = declare_option(
        "Column with the longitude or easting. Default: detected from its name.", metavar="COLUMN"
    )
    y: str | None = declare_option(
        "Column with the latitude or northing. Default: detected from its name.", metavar="COLUMN"
    )
    crs: str | int | None = declare_option(
        "Coordinate reference system, for example EPSG:32633, or 'planar' for metres on a plane.", metavar="CRS"
    )
    predictors: list[str] | str | None = declare_option(
        "Predictors to use. Default: every band of `rasters`, or else all other columns except identifiers.",
        metavar="COLUMNS",
        parse=join_values,
    )
    drop: list[str] | str | None = declare_option(
        "Columns to exclude from the predictors.", metavar="COLUMNS", parse=join_values
    )
    categorical: list[str] | str | None = declare_option(
        "Numeric predictors whose values are category codes.", metavar="COLUMNS", parse=join_values
    )
    source: str | None = declare_option(
        "Column with the data source of each row. Adds the source audit.", metavar="COLUMN"
    )
    group: str | None = declare_option("Column with the group of each row. Adds group folds.", metavar="COLUMN")
    weight: str | None = declare_option("Column with the weight of each row in the fits.", metavar="COLUMN")
    task: str | None = declare_option(
        "regression or classification. Default: classification for text and class codes.", metavar="TYPE"
    )
    na_values: list[float | str] | str | None = declare_option(
        "Additional values that mean missing data. NAME=NUMBER applies to one column, band or raster file.",
        metavar="VALUES",
        parse=join_values,
    )
    real_values: list[float | str] | str | None = declare_option(
        "Values to keep as data although they look like nodata codes, such as -9999.",
        metavar="VALUES",
        parse=join_values,
    )
    decimal: str | None = declare_option(
        "Decimal separator, '.' or ','. Needed only if the numbers are ambiguous.", metavar="SEPARATOR"
    )
    rasters: list[str] = declare_option(
        "Rasters of the predictors, which are read at the sample locations. Maps use the grid of the first.",
        [],
        metavar="FILE...",
        parse=list,
    )
    resampling: dict[str, str] | None = declare_option(
        "Method for a band that is not on the grid of the first raster, such as cover=mode: average, mode, nearest, "
        "bilinear or another of rasterio's, circular or fraction.",
        metavar="BAND=METHOD",
        parse=lambda values: parse_assignments(split_names(values)),
    )
    footprint: Distance | None = declare_option(
        "Diameter of the circular plots, for example 25m. Rasters are averaged over each circle.", metavar="DISTANCE"
    )


@dataclass(frozen=True, kw_only=True)
class ValidationSettings(Settings):
    """The [validation] section: the arguments of `validate`."""

    domain: list[str] = declare_option(
        "Rasters, polygons or points of the area for which the map's accuracy is estimated. Default: `rasters`.",
        [],
        metavar="FILE...",
        parse=list,
    )
    model: list[str] = declare_option(
        f"Models to validate: {', '.join(NAMED_MODELS)}. The findings are about the first. Default: forest.",
        ["forest"],
        metavar="NAMES",
        parse=split_names,
    )
    trees: int = declare_option(
        "Number of trees in the baselines and in each model that is selected by name.", DEFAULT_TREE_COUNT
    )
    strata: dict[str, int | list[float] | str] | None = declare_option(
        "Bins of the model 'strata', for each predictor: a bin count, a list of edges, or 'classes'.",
        metavar="COLUMN=BINS",
        parse=parse_strata,
    )
    radii: Distances | None = declare_option(
        "Radii of the buffer curve, for example 0:150km:10km (first:last:step) or 0,5km,50km. "
        "Default: derived from the variogram of the target.",
        metavar="DISTANCES",
    )
    diameter: Distance | None = declare_option(
        "Maximum diameter of a cluster fold, for example 150km. Default: derived from the variogram of the target.",
        metavar="DISTANCE",
    )
    test_points: int = declare_option("Number of test points in each repeat of the buffer curve.", 100)
    repeats: int = declare_option("Number of repeats of the buffer curve.", 10)
    curve_trees: int | str = declare_option(
        "Number of trees behind the buffer curve: auto estimates the curve of a large table from fewer trees, all "
        "uses every tree, and a number sets the count.",
        "auto",
        metavar="COUNT",
    )
    within_range: bool | None = declare_option(
        "In the buffer curve, test only samples whose predictors are within the range of the samples outside their "
        "buffer. Default: on if enough samples remain for one repeat."
    )
    equal_size: bool = declare_option("Add a second buffer curve in which all training sets have the same size.", False)
    diagonals: bool = declare_option("Add x + y and x - y to the predictors of the coordinates baseline.", False)
    folds: list[str] = declare_option(
        f"Additional fold schemes: {_format_scheme_names()}. Random and cluster folds always run, and kNNDM folds run "
        "if there is a domain.",
        [],
        metavar="NAMES",
        parse=split_names,
    )
    k: int = declare_option("Number of folds in each K-fold scheme of the validation.", 10)
    buffer: Distance | None = declare_option(
        "Exclude training rows within this distance of each test fold in `folds`, for example 10km. "
        "Default: no buffer.",
        metavar="DISTANCE",
    )
    main_folds: str | None = declare_option(
        "Scheme for importance, selection, the source audit, residual filtering and the comparison of residuals: "
        "random, cluster or one of `folds`. Default: k-means regions for importance and selection, cluster folds for "
        "the comparison of residuals, and blocks of varying size for the other two.",
        metavar="NAME",
    )
    block_sizes: Distances | None = declare_option(
        "Repeat block folds at each of these block sizes, for example 10km,25km.", metavar="DISTANCES"
    )
    importance: bool = declare_option("Add the permutation importance of each predictor.", False)
    importance_groups: dict[str, list[str] | str] | None = declare_option(
        "Named groups of predictors to permute together. Implies `importance`.",
        metavar="NAME=COLUMNS",
        parse=parse_assignments,
    )
    select: str | None = declare_option(
        "Select predictors within each training set, by importance (top) or by forward selection (forward). "
        "A count can follow, as in top:5.",
        metavar="METHOD",
    )
    all_models: bool = declare_option(
        "Compute importance, selection and the spread over seeds for every model, not only the first.", False
    )
    filter_residuals: bool = declare_option(
        "Show how much the scores would be inflated by removing the rows with the largest errors. "
        "All other results still use every row.",
        False,
    )
    reference: str | None = declare_option(
        "Source with which the source audit compares the others. Default: the largest source that is named like "
        "field data, or else the largest.",
        metavar="SOURCE",
    )
    boundary: str | None = declare_option(
        "Polygon file from which `source_distances` are measured. Default: the rows of the reference source.",
        metavar="FILE",
    )
    source_distances: Distances | None = declare_option(
        "Repeat the source audit with only the rows within each of these distances of the reference source, "
        "for example 5km,20km.",
        metavar="DISTANCES",
    )
    variogram_distance: Distance | None = declare_option(
        "Maximum distance of the variograms and correlograms. Default: one third of the extent of the samples.",
        metavar="DISTANCE",
    )
    variogram_width: Distance | None = declare_option(
        "Width of a distance bin. Default: one fifteenth of `variogram_distance`.", metavar="DISTANCE"
    )
    variogram_estimator: str = declare_option(
        "Estimator of the semivariance: matheron or cressie.", "matheron", metavar="NAME"
    )
    variogram_shape: str = declare_option(
        "Model to fit to each variogram: exponential, spherical, gaussian or weibull.", "exponential", metavar="NAME"
    )
    directions: list[float] = declare_option(
        f"Add a variogram of the target along each of up to {MAX_DIRECTIONS} bearings, in degrees clockwise from "
        "north, for example 0,45,90,135.",
        [],
        metavar="DEGREES",
        parse=split_names,
    )
    seed: int = declare_option("Random seed for the folds, the test points and models that are selected by name.", 0)
    device: str = declare_option("Device to compute on: auto, cpu or gpu.", "auto", metavar="NAME")
    workers: int | None = declare_option("Number of threads. Default: one for each core.")
    processes: int | None = declare_option(
        "Number of Dask worker processes to start. Use it for models that do not release the GIL."
    )
    scheduler: str | None = declare_option(
        "Address of a Dask scheduler to run on, for example tcp://HOST:8786.", metavar="ADDRESS"
    )


@dataclass(frozen=True, kw_only=True)
class MapSettings(Settings):
    """The [map] section: what `farfold map` adds to a study."""

    layers: list[str] | None = declare_option(
        "Layers to write in addition to the prediction: distance, expected_error, expected_skill, dissimilarity, "
        "applicability, density. Default: all except expected_skill.",
        metavar="NAMES",
        parse=split_names,
    )
    seeds: int = declare_option(
        "Number of seeds with which the first model is fitted. Above 1, adds a map of the spread between them.", 1
    )
    without: str | None = declare_option(
        "Also map the mean and spread of the models without this model.", metavar="MODEL"
    )
    position: bool = declare_option("Add x, y, x + y and x - y to the predictors.", False)
    upscalers: Distance | None = declare_option(
        "Square size, for example 50km, of a checkerboard test that compares three mapping methods: stratification, "
        "the forest, and the forest with coordinates as predictors. Also writes a map for each method.",
        metavar="DISTANCE",
    )
