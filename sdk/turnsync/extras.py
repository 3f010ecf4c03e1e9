"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from turnsync.errors import Unsupported


class MissingExtra(Unsupported, ImportError):
    """A feature was used without the extra that it needs."""


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Wrap the imports of an optional feature, so that a missing one names its extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"{feature} needs the extra turnsync[{extra}] ({error.name} is not installed). "
            f'From a clone of turnsync, run: pip install ".[{extra}]"'
        ) from error
