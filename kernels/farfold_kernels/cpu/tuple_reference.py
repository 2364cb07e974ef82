"""Pass a named tuple to compiled functions as one pointer.

Numba passes a tuple field by field, and an array as seven words or more. The forest's tuples total hundreds of words,
which would be copied at every call and would account for most of the code to compile.

Each attribute access loads the field again, so a hot loop should first assign its arrays to local variables.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import intrinsic, models, register_model


class _ReferenceType(types.Type):
    """The Numba type of a pointer to a named tuple."""

    def __init__(self, tuple_type: Any) -> None:
        self.tuple_type = tuple_type
        super().__init__(f"Reference({tuple_type})")


@register_model(_ReferenceType)
class _ReferenceModel(models.PrimitiveModel):
    """Represents a reference as an LLVM pointer."""

    def __init__(self, manager: Any, reference_type: _ReferenceType) -> None:
        pointer_type = manager.lookup(reference_type.tuple_type).get_value_type().as_pointer()
        super().__init__(manager, reference_type, pointer_type)


@infer_getattr
class _ReferenceAttributes(AttributeTemplate):
    """Infers the types of a reference's attributes. A nested named tuple is again a reference."""

    key = _ReferenceType

    def generic_resolve(self, reference_type: _ReferenceType, name: str) -> Any:
        tuple_type = reference_type.tuple_type
        field_type = tuple_type[tuple_type.fields.index(name)]
        return _ReferenceType(field_type) if isinstance(field_type, types.BaseNamedTuple) else field_type


@lower_getattr_generic(_ReferenceType)
def _load_field(context: Any, builder: Any, reference_type: _ReferenceType, pointer: Any, name: str) -> Any:
    """Generate the code that reads the field `name` through a reference."""
    field_index = reference_type.tuple_type.fields.index(name)
    field_pointer = cgutils.gep_inbounds(builder, pointer, 0, field_index)
    if isinstance(reference_type.tuple_type[field_index], types.BaseNamedTuple):
        return field_pointer
    return builder.load(field_pointer)


@intrinsic
def make_reference(typing_context: Any, named_tuple: Any) -> Any:
    """Return a reference that has the fields of `named_tuple`. It is valid until the calling function returns."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once_value(builder, arguments[0])

    return _ReferenceType(named_tuple)(named_tuple), generate_code
