"""Reject a job that cannot fit in memory, before it starts."""

import sys

from farfold.errors import InputError

_MAX_UNCHECKED_BYTES = 500e6  # assumed to fit on any machine


def format_bytes(byte_count: float) -> str:
    """Format a size as "1.5 GB" or "20 MB"."""
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:,.0f} MB"


def _get_memory_limit() -> int:
    """Return the machine's memory in bytes, or the limit of a container or of `ulimit -v` if that is lower."""
    from distributed.system import memory_limit

    if sys.platform == "win32":
        return memory_limit()
    import resource

    address_space_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return min(memory_limit(), address_space_limit) if address_space_limit > 0 else memory_limit()


def check_memory(required_bytes: float, description: str, hint: str) -> None:
    """Raise `InputError` with `hint` if the job named by `description` needs more memory than there is.

    `required_bytes` should be a lower bound, so that no job that would fit is rejected.
    """
    if required_bytes <= _MAX_UNCHECKED_BYTES:
        return
    limit_bytes = _get_memory_limit()
    if required_bytes > limit_bytes:
        raise InputError(
            f"{description} needs at least {format_bytes(required_bytes)} of memory, "
            f"and there is {format_bytes(limit_bytes)}. {hint}"
        )
