"""Build folds from a scheme name such as "block:50km", as the command line and study.toml give it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from farfold.errors import InputError, format_names
from farfold.execution.runner import Runner
from farfold.folds.folds import Folds
from farfold.registry import FOLD_SCHEMES
from farfold.samples.samples import Samples
from farfold.space.units import Distance

if TYPE_CHECKING:
    from farfold.samples.domain import Domain  # imports the table readers, which most schemes do not need


@dataclass(frozen=True, eq=False)
class FoldRequest:
    """The inputs of a scheme's builder in `registry.FOLD_SCHEMES`."""

    samples: Samples
    domain: "Domain | None"
    k: int
    default_size_m: float  # of blocks, clusters and buffers
    seed: int
    runner: Runner
    argument: str = ""  # the text after the colon in the scheme name

    @property
    def size(self) -> Distance:
        """The argument as a distance, or the default size if there is no argument."""
        return self.argument or self.default_size_m

    def parse_number(self, number_type: type, default: float) -> Any:
        """Return the argument as `number_type`. Other text is returned as it is, for the scheme to reject."""
        try:
            return number_type(self.argument or default)
        except ValueError:
            return self.argument


class _SchemeName(NamedTuple):
    scheme: str
    argument: str


def _parse_scheme_name(name: str) -> _SchemeName:
    scheme, _, argument = name.partition(":")
    return _SchemeName(scheme.strip().lower().replace("-", "_"), argument.strip())


def list_fold_columns(names: Iterable[str]) -> list[str]:
    """Return the table columns that the scheme `names` refer to, such as "site" in "group:site"."""
    columns = []
    for scheme, argument in map(_parse_scheme_name, names):
        if argument and scheme in FOLD_SCHEMES and FOLD_SCHEMES[scheme].argument == "COLUMN":
            columns.append(argument)
    return columns


def build_named_folds(name: str, request: FoldRequest, buffer: Distance | None) -> Folds:
    """Return the folds of the scheme `name`, with `buffer` added unless the scheme has buffers of its own."""
    scheme, argument = _parse_scheme_name(name)
    if scheme not in FOLD_SCHEMES:
        raise InputError(
            f"There is no fold scheme {name!r}. Set `folds` to one or more of {format_names(FOLD_SCHEMES, 30)}."
        )
    if argument and FOLD_SCHEMES[scheme].argument is None:
        raise InputError(f"The fold scheme {name!r} takes no value after a colon. In `folds`, write {scheme!r}.")
    if not argument and FOLD_SCHEMES[scheme].requires_argument:
        usage = f"{scheme}:{FOLD_SCHEMES[scheme].argument}"
        raise InputError(f"The fold scheme {name!r} needs a value after a colon. In `folds`, write {usage}.")
    build_folds = resolve_name(FOLD_SCHEMES[scheme].builder)
    try:
        folds = build_folds(replace(request, argument=argument))
        return folds.with_buffer(buffer) if folds.squared_radii is None else folds
    except InputError as error:
        # These values came from the scheme name, so the message must not point to an option.
        reason = str(error).replace("`size`", "the size")
        if argument and FOLD_SCHEMES[scheme].argument == "K":
            reason = reason.replace("`k`", "the fold count")
        if argument and FOLD_SCHEMES[scheme].argument == "DIAMETER":
            reason = reason.replace("`diameter`", "the diameter")
        raise InputError(f"Cannot make the folds {name!r}. {reason}") from None
