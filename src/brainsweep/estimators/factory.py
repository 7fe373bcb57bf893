"""The lookup of a probe's class by its name in a study."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from brainsweep.config.probes import PROBES

if TYPE_CHECKING:
    from brainsweep.estimators.probe import BaseProbe


def get_probe_class(name: str) -> type["BaseProbe"]:
    """Import and return the class of the probe `name`, which must be a key of `PROBES`."""
    return resolve_name(PROBES[name])
