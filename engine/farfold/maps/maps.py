"""The result of `predict_map`."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from farfold.errors import InputError, format_names
from farfold.io.nodata import split_values
from farfold.io.rasters.writing import Layer
from farfold.io.scratch import format_source
from farfold.maps.totals import format_table
from farfold.samples.samples import Samples

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MANIFEST_ATTRIBUTES = ("cells", "totals", "outside_share", "applicability", "error_curve", "notes", "device")


@dataclass(frozen=True, eq=False, repr=False)
class Maps:
    """The result of `predict_map`: the files that it wrote, their totals, and the fitted models.

    Attributes
    ----------
    directory : Path
        The output directory. For a URL, it is the local copy.
    layers : list of Layer
        The name, bands and description of each GeoTIFF.
    files : dict of str to Path
        The GeoTIFF of each layer.
    totals : DataFrame
        For each model (`map`), the true area `area_ha`, the area-weighted `mean`, and the `total` of value times
        hectares. For classification, each `class` has a row with its area and its fraction `share`. With an area of
        applicability, `area_outside` and `total_outside` are the fractions that are outside it.
    cells : int
        The number of cells that have a prediction.
    outside_share : float or None
        The fraction of the area that is outside the area of applicability. None if that was not computed.
    applicability : dict or None
        The `threshold`, `folds` and `weights` of the area of applicability. None if that was not computed.
    error_curve : DataFrame or None
        The curve from which the expected error was interpolated: `distance_m`, the number of tests `n`, and the
        `measured` and `expected` errors. None if the expected error was not computed.
    models : dict of str to estimator
        The models, fitted on all samples.
    samples : Samples
        The training samples.
    notes : list of str
        Remarks on the result, such as layers that were omitted.
    device : str
        The device of the run: "cpu" or "gpu".

    Examples
    --------
    >>> import farfold as ff
    >>> import pandas as pd
    >>> from pathlib import Path
    >>> _ = Path("rain.asc").write_text("ncols 2\\nnrows 1\\nxllcorner 0\\nyllcorner 0\\ncellsize 100\\n1.5 3.5\\n")
    >>> plots = pd.DataFrame({"x": [25, 75, 150], "y": 50, "rain": [1.5, 1.5, 3.5], "agb": [2.5, 3.5, 7.0]})
    >>> samples = ff.Samples(plots, target="agb", crs="planar")
    >>> maps = ff.predict_map(samples, "rain.asc", "maps", "linear", layers=["distance"])
    >>> maps.cells, maps.files["distance"].name
    (2, 'distance.tif')
    """

    directory: Path
    layers: list[Layer]
    totals: pd.DataFrame
    cells: int
    outside_share: float | None
    applicability: dict[str, Any] | None
    error_curve: pd.DataFrame | None
    models: dict[str, Any]
    samples: Samples
    notes: list[str]
    device: str

    @property
    def files(self) -> dict[str, Path]:
        """The path of the GeoTIFF for each layer name."""
        return {layer.name: self.directory / layer.file_name for layer in self.layers}

    @property
    def metadata(self) -> dict[str, Any]:
        """The results that maps.json records."""
        metadata = {name: getattr(self, name) for name in _MANIFEST_ATTRIBUTES}
        return metadata | {"distance": self.samples.locations.distance}

    def plot(self, layers: Iterable[str] | str = "prediction") -> "Figure":
        """Plot layers of the map with the sample locations.

        Parameters
        ----------
        layers : str or list of str, default "prediction"
            Keys of `files`. Up to eight bands of each layer are plotted.

        Returns
        -------
        matplotlib.figure.Figure
            A figure with one panel for each band.
        """
        from farfold.maps.figures import plot_layers

        layers_by_name = {layer.name: layer for layer in self.layers}
        names = split_values(layers)
        if not names or not set(names) <= set(layers_by_name):
            raise InputError(f"Set `layers` to one or more of {format_names(layers_by_name)}, not {layers!r}.")
        return plot_layers([layers_by_name[str(name)] for name in names], self.directory, self.samples)

    def __repr__(self) -> str:
        file_names = ", ".join(layer.file_name for layer in self.layers)
        location = format_source(self.directory)
        heading = f"Maps of {self.samples.target!r} over {self.cells:,} cells, in {location}: {file_names}"
        return "\n".join([heading, format_table(self.totals), *self.notes])
