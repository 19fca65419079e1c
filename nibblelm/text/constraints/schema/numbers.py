"""Keeping a schema's numbers true in llguidance, which reads each as a 64-bit float."""

import json
import math
from typing import Any

from nibblelm.text.constraints.schema.keywords import OutOfReachError

_EXACT = 2**53  # past it, floats skip some integers
_LARGEST = 9 * 10**18  # it counts in 64 bits


def exact_bound(bound: float, is_lower: bool) -> float:
    if not is_lower:
        return -exact_bound(-bound, is_lower=True)
    if bound < -_LARGEST:
        return -_LARGEST
    return int(math.nextafter(bound, math.inf)) if _EXACT <= abs(bound) <= _LARGEST else bound


def exact_values(values: list[Any]) -> list[Any]:
    """Those that no rounding changes."""
    exact = [it for it in values if json.loads(json.dumps(it), parse_int=float) == it]
    if values and not exact:
        raise OutOfReachError("a listed integer beyond 2^53 cannot be enforced. Use a string.")
    return exact
