"""Generate command-line parameters from the declarations in `farfold.settings`, and convert their values back."""

import inspect
import re
from collections.abc import Callable, Collection
from dataclasses import MISSING, Field, fields
from typing import Annotated, Any

import typer

from farfold.settings import Settings, format_flag, join_values, split_names

_COMMA_SEPARATED_PARSERS = (join_values, split_names)


def _format_help(declaration: Field[Any]) -> str:
    option = declaration.metadata["option"]
    text = re.sub(r"`(\w+)`", lambda match: format_flag(match[1]), option.help)
    if option.parse in _COMMA_SEPARATED_PARSERS:
        return f"{text} Separate values with commas."
    if option.parse not in (None, list):
        return f"{text} Repeat the option for each entry."
    return text


def _choose_value_type(declaration: Field[Any]) -> Any:
    """Return the type as which the command line parses an option. The settings validate all text afterwards."""
    if declaration.metadata["option"].parse is not None:
        return list[str] | None
    if declaration.type in (bool, bool | None, int, int | None):
        return declaration.type
    return str | None


def _build_parameter(declaration: Field[Any], default: Any) -> inspect.Parameter:
    # An explicit flag stops Typer from adding --no-NAME, which only options with an automatic default need.
    flags = [] if declaration.type == bool | None else [format_flag(declaration.name)]
    option = typer.Option(*flags, help=_format_help(declaration), metavar=declaration.metadata["option"].metavar)
    return inspect.Parameter(
        declaration.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if default is MISSING else default,
        annotation=Annotated[_choose_value_type(declaration), option],
    )


def add_options[Command: Callable[..., None]](
    section: type[Settings],
    *,
    names: Collection[str] | None = None,
    required: Collection[str] = (),
    overrides_file: bool = False,
) -> Callable[[Command], Command]:
    """Return a decorator that gives a command the options of `section`, which it receives as `**options`.

    `names` selects some of the options, and `required` removes defaults. With `overrides_file`, every default is None,
    so that the command can tell which options were given.
    """
    defaults = section.get_defaults()
    added_parameters = []
    for declaration in fields(section):
        is_selected = names is None or declaration.name in names
        if not is_selected or declaration.name == "path":  # the table is a positional argument
            continue
        default = defaults[declaration.name]
        if declaration.name in required:
            default = MISSING
        elif overrides_file or isinstance(default, list):
            default = None
        added_parameters.append(_build_parameter(declaration, default))

    def decorator(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = signature.parameters.values()
        arguments = [parameter for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
        keywords = [parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
        command.__signature__ = signature.replace(  # type: ignore[attr-defined]
            parameters=[*arguments, *added_parameters, *keywords]
        )
        return command

    return decorator


def parse_settings[Section: Settings](section: type[Section], options: dict[str, Any]) -> Section:
    """Return the settings of `section` from a command's `options`. An option that is None keeps its default."""
    values = {}
    for declaration in fields(section):
        value = options.get(declaration.name)
        if value is not None:
            parse = declaration.metadata["option"].parse
            values[declaration.name] = value if parse is None else parse(value)
    return section.from_values(values)
