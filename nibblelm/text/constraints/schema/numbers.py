"""Keeping a schema's numbers true in llguidance, which reads each as a 64-bit float."""

import json
import math
from typing import Any

from nibblelm.text.constraints.schema.keywords import OutOfReachError

_EXACT = 2**53  # past it, floats skip some integers
_LARGEST = 9 * 10**18  # it counts in 64 bits


def exact_bound(keyword: str, bound: float) -> float:
    """A bound that rounding would loosen is moved inwards by a float's step."""
    inwards = math.inf if keyword.endswith("inimum") else -math.inf
    if abs(bound) > _LARGEST:
        return max(bound, -_LARGEST) if inwards > 0 else min(bound, _LARGEST)
    is_exact = abs(bound) < _EXACT or (float(bound) == bound and "exclusive" not in keyword)
    return bound if is_exact else int(math.nextafter(bound, inwards))


def exact_values(values: list[Any]) -> list[Any]:
    """Those that no rounding changes."""
    exact = [it for it in values if json.loads(json.dumps(it), parse_int=_as_read) == it]
    if values and not exact:
        raise OutOfReachError("a listed integer is too large to be enforced. Use a string.")
    return exact


def _as_read(digits: str) -> float:
    return max(-_LARGEST, min(float(digits), _LARGEST))
