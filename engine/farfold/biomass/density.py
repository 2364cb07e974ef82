"""Assign a wood density to each tree, from measurements, a reference table or means."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from farfold.biomass.allometry import DENSITY_RANGE
from farfold.biomass.measurement_table import MeasurementTable, read_measurement_table
from farfold.errors import InputError, format_names
from farfold.io.inputs import prefix_errors_with_path
from farfold.io.tables.column_names import normalize_name
from farfold_kernels.arrays import Array

_DENSITY_COLUMN_NAMES = ("wd", "wooddensity", "density", "meanwd", "wsg", "rho", "wooddensitygcm3")
_SPECIES_COLUMN_NAMES = ("species", "binomial", "scientificname", "taxon", "epithet")
_UNIDENTIFIED_EPITHETS = {"", "sp", "spp", "indet"}


class _Taxon(NamedTuple):
    """A normalised scientific name."""

    genus: str
    species: str  # the binomial, or "" if the species is unidentified


class _Taxa(NamedTuple):
    """The scientific names of a table, each parsed once."""

    unique_taxa: pd.DataFrame  # a `_Taxon` row for each unique name
    inverse_indices: Array  # the row of `unique_taxa` for each row of the table


class _CoalescedValues(NamedTuple):
    """The result of `_coalesce_densities`, with one element per tree."""

    values: Array
    origin_indices: Array  # the index of the origin that supplied each value


class WoodDensities(NamedTuple):
    """The result of `assign_wood_densities`, with one element per tree."""

    values: Array  # in g/cm³
    origins: Any  # a pandas string array: "measured", "given", "species", "genus", "plot mean" or "overall mean"
    notes: list[str]


def _parse_taxon(text: str) -> _Taxon:
    """Parse a scientific name, ignoring authors, hybrid signs, and a repeated or abbreviated genus."""
    genus, *other_words = normalize_name(text.replace("_", " ")).split() or [""]
    epithet = next((word for word in other_words if word not in (genus, f"{genus[0]}.", "x", "×")), "")
    if epithet.rstrip(".0123456789") in _UNIDENTIFIED_EPITHETS:
        return _Taxon(genus, "")
    return _Taxon(genus, f"{genus} {epithet}")


def _parse_taxa(table: MeasurementTable, genus_column: str | None = None, species_column: str | None = None) -> _Taxa:
    """Parse the scientific names in separate genus and species columns, or in one column of binomials."""
    genus_column = table.find_column(genus_column, "genus", ["genus"])
    if genus_column:
        species_column = table.find_column(species_column, "species", _SPECIES_COLUMN_NAMES)
    else:
        species_column = table.require_column(species_column, "species", _SPECIES_COLUMN_NAMES)
    name_parts = [table.parser.get_text(column).fillna("") for column in (genus_column, species_column) if column]
    full_names = name_parts[0] + " " + name_parts[1] if len(name_parts) == 2 else name_parts[0]
    inverse_indices, unique_names = pd.factorize(full_names)
    has_genera = genus_column and name_parts[0].any()
    if species_column and not has_genera and not unique_names.str.strip().str.contains("[ _]").any():
        raise InputError(
            f"Column {species_column!r} has no binomials, and the table has no genus names. Add a column 'genus'."
        )
    unique_taxa = pd.DataFrame([_parse_taxon(name) for name in unique_names.tolist()], columns=["genus", "species"])
    return _Taxa(unique_taxa, inverse_indices)


def _read_mean_densities(wood_density: Any) -> dict[str, pd.Series]:
    """Return the mean densities by "species" and by "genus". A genus mean is the mean of its species means."""
    with prefix_errors_with_path(wood_density):
        table = read_measurement_table(wood_density, "genus")
        # A prefix is matched because the column name can end with a unit.
        density_column = next(
            (name for name in table.parser.names if normalize_name(name).startswith("wood density")), None
        )
        try:
            taxa = _parse_taxa(table)
            density_column = table.require_column(density_column, "density", _DENSITY_COLUMN_NAMES)
        except InputError:
            raise InputError(
                "`wood_density` needs one column named 'wd' or 'wood density', and 'genus' and 'species' or "
                f"'binomial'. Its columns are {format_names(table.parser.names)}. Rename them."
            ) from None
        densities = DENSITY_RANGE.validate(table.parser.parse_numbers(density_column), is_column=True)
        records = taxa.unique_taxa.take(taxa.inverse_indices).assign(density=densities).dropna()
    species_means = records[records["genus"] != ""].groupby(["genus", "species"])["density"].mean()
    return {
        "species": species_means.droplevel("genus").drop("", errors="ignore"),
        "genus": species_means.groupby("genus").mean(),
    }


def _coalesce_densities(densities_by_origin: dict[str, Array]) -> _CoalescedValues:
    """Select the first density that is not NaN for each tree, in the order of `densities_by_origin`."""
    candidates = list(densities_by_origin.values())
    valid_masks = [~np.isnan(densities) for densities in candidates]
    return _CoalescedValues(
        values=np.select(valid_masks, candidates, np.nan),
        origin_indices=np.select(valid_masks, list(range(len(candidates)))),
    )


def assign_wood_densities(
    table: MeasurementTable,
    keep_mask: Array,
    plot_codes: Array,
    wood_density: Any,
    *,
    density_column: str | None,
    genus_column: str | None,
    species_column: str | None,
) -> WoodDensities:
    """Return the wood density of each tree in `keep_mask`. `plot_codes` has the integer plot code of these trees.

    The order of precedence is the tree's measured density, `wood_density` (a number, or the species mean and then the
    genus mean of a table), the plot mean, and the mean of all trees.
    """
    tree_count = len(plot_codes)
    density_column = table.find_column(density_column, "density", _DENSITY_COLUMN_NAMES)
    if density_column:
        measured = DENSITY_RANGE.validate(table.parser.parse_numbers(density_column), is_column=True)[keep_mask]
    else:
        measured = np.full(tree_count, np.nan)
    densities_by_origin = {"measured": measured}
    if isinstance(wood_density, Real):
        densities_by_origin["given"] = np.full(tree_count, DENSITY_RANGE.validate(float(wood_density)))
    elif wood_density is not None:
        unique_taxa, inverse_indices = _parse_taxa(table, genus_column, species_column)
        taxon_indices = inverse_indices[keep_mask]
        for rank, mean_densities in _read_mean_densities(wood_density).items():
            densities_by_origin[rank] = unique_taxa[rank].map(mean_densities).to_numpy(float)[taxon_indices]

    matched_densities = pd.Series(_coalesce_densities(densities_by_origin).values)
    if matched_densities.isna().all():
        raise InputError(
            "No tree has a wood density. Set `wood_density` to a table that contains the genera of the trees, "
            "or to one value in g/cm³."
        )
    densities_by_origin["plot mean"] = matched_densities.groupby(plot_codes).transform("mean").to_numpy()
    densities_by_origin["overall mean"] = np.full(tree_count, matched_densities.mean())
    values, origin_indices = _coalesce_densities(densities_by_origin)

    origins = list(densities_by_origin)
    origin_counts = zip(origins, np.bincount(origin_indices), strict=False)
    summary = ", ".join(f"{origin} ({count:,})" for origin, count in origin_counts if count)
    notes = [f"Origin of the wood densities, with the number of trees: {summary}."]
    if "genus" in densities_by_origin and matched_densities.hasnans:
        unmatched_genera = unique_taxa["genus"].take(taxon_indices[matched_densities.isna()])
        genus_counts = unmatched_genera.replace("", "(blank)").value_counts()
        notes.append(f"Genera that are not in `wood_density`: {format_names(genus_counts.index)}.")
    return WoodDensities(values, pd.array(origins, "str").take(origin_indices), notes)
