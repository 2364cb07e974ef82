"""The result type of the biomass functions: a table of biomass values with coordinates, and its filter counts."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from farfold.errors import InputError
from farfold.samples.reading import read_samples
from farfold.samples.samples import Samples
from farfold.space.crs import LON_LAT


def get_coordinate_names(crs: Any) -> list[str]:
    """Return the names of the two coordinate columns of a table in `crs`."""
    return ["lon", "lat"] if crs == LON_LAT else ["x", "y"]


@dataclass(frozen=True, eq=False, repr=False)
class Measurements:
    """Biomass values with coordinates, as returned by `plot_biomass`, `read_gedi` and `plots_to_pixels`.

    Attributes
    ----------
    table : DataFrame
        One row per plot, shot or pixel. The coordinates are `lon` and `lat`, or `x` and `y` in `crs`. Biomass is
        `agb`, in Mg/ha.
    removed : DataFrame
        One row per filter, in the order applied: its name (`filter`), the number of rows that it removed (`removed`)
        and the number of rows remaining (`left`).
    kind : str
        What the rows represent, such as "plots", "GEDI shots" or "pixels".
    crs : str or None
        The coordinate reference system, or None if the table has no coordinates.
    notes : list of str
        The assumptions and imputations that were made.
    target : str
        The name of the target column.
    source : str or None
        The name of the column that identifies the source of each row, if there is one.
    predictors : list of str
        The columns that `to_samples` uses as predictors if it is called without rasters.
    trees : DataFrame or None
        For `plot_biomass`, one row per tree with its diameter, height, wood density and mass, and the origin of its
        height (`height_fitted`) and density (`density_from`).

    Examples
    --------
    >>> import farfold as ff
    >>> import pandas as pd
    >>> table = pd.DataFrame({"lon": [34.1, 34.2, 34.3], "lat": 11.0, "agbd": [25, -9999, 80]})
    >>> shots = ff.biomass.read_gedi(table, quality=False, progress=False)
    >>> shots.removed["removed"].tolist()
    [0, 1, 0]
    >>> shots.to_samples().y.tolist()
    [25.0, 80.0]
    """

    table: pd.DataFrame
    removed: pd.DataFrame
    kind: str
    crs: Any
    notes: list[str] = field(default_factory=list)
    target: str = "agb"
    source: str | None = None
    predictors: list[str] = field(default_factory=list)
    trees: pd.DataFrame | None = None

    @property
    def coordinates(self) -> list[str]:
        """The names of the two coordinate columns. InputError is raised if the table has none."""
        if self.crs is None:
            raise InputError(
                "These plots have no coordinates. Add coordinate columns to the tree table, or join them to `table`."
            )
        return get_coordinate_names(self.crs)

    @property
    def history(self) -> list[str]:
        """A sentence on the rows that the filters removed, if there were any, followed by `notes`."""
        removals = [f"{name} ({count:,})" for name, count, _ in self.removed.to_numpy() if count]
        if not removals:
            return list(self.notes)
        return [f"Filters removed: {'; '.join(removals)}.", *self.notes]

    def to_samples(self, rasters: Any = None, **options: Any) -> Samples:
        """Convert the measurements to `Samples`.

        Other columns of `table`, such as a standard error, are derived from the measurement itself. They become
        predictors only if they are listed in the option `predictors`.

        Parameters
        ----------
        rasters : path, xarray object, Stack, or a list or dict of these, optional
            Rasters whose bands become the predictors, as for `open_stack`.
        **options
            Further keyword arguments for `Samples`.

        Returns
        -------
        Samples
            One sample per row. Its notes start with `history`.
        """
        x_column, y_column = self.coordinates
        if options.keys() & {"predictors", "group", "source"}:
            frame = self.table
        else:
            columns = [x_column, y_column, self.target, *self.predictors]
            if self.source:
                columns.append(self.source)
            frame = self.table[columns]
        default_options: dict[str, Any] = {
            "x": x_column,
            "y": y_column,
            "crs": self.crs,
            "target": self.target,
            "task": "regression",
            "source": self.source,
            "predictors": self.predictors if rasters is None else None,
        }
        samples = read_samples(frame, rasters=rasters, **(default_options | options))
        samples.notes = self.history + samples.notes
        return samples

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        lines = [f"{len(self):,} {self.kind}, with a mean {self.target} of {self.table[self.target].mean():.4g}"]
        if len(self.removed):
            lines.append(self.removed.to_string(index=False))
        return "\n".join([*lines, *self.notes])
