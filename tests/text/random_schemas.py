"""Seeded schemas that mix the keywords which are rewritten, over few enough values to collide."""

import random

_NAMES = ["a", "b", "kind"]
_VALUES = ["a", "ab", "", 0, 1, 2.5, True, False, None]
_PATTERNS = [
    *("^[ab]+$", "a", "^(?!a)[ab]{1,2}$", r"^(?=.*1)(?!.*aa)[a1]{2,4}$", "^(?!ab)[ab]*$"),
    *(r"^(?![-a]*$)[-ab]{0,3}$", r"^(?!.*[^a])\w*$", r"^(a)\1$", "^a$|^b"),
]


def random_schema(seed):
    rng = random.Random(seed)

    def some(items):
        return rng.sample(items, rng.randint(1, 3))

    def sometimes(**keywords):
        return {key: value for key, value in keywords.items() if rng.random() < 0.4}

    def leaf():
        return rng.choice(
            [
                {"type": some(["string", "integer", "number", "boolean", "null"])},
                {"type": "string"} | sometimes(pattern=rng.choice(_PATTERNS), maxLength=2),
                {"type": "integer"} | sometimes(minimum=0, exclusiveMaximum=4),
                {"enum": some(_VALUES)},
                {"const": rng.choice(_VALUES)},
                {"required": some(_NAMES)},
            ]
        )

    def part(depth):
        if depth == 0:
            return leaf()

        def inner():
            return part(rng.randrange(depth))

        def record():
            properties = {name: inner() for name in some(_NAMES)}
            return {"type": "object", "properties": properties} | sometimes(
                required=some(_NAMES), additionalProperties=rng.choice([False, leaf()])
            )

        kinds = [
            record,
            lambda: record() | {"dependentRequired": {"a": ["b"]}},
            lambda: record() | {"if": record(), "then": record()} | sometimes(**{"else": record()}),
            lambda: {"oneOf": [record(), record(), inner()]},
            lambda: {rng.choice(["oneOf", "anyOf", "allOf"]): [inner(), inner()]},
            lambda: inner() | {"not": inner()},
            lambda: {"type": "array", "items": inner(), "contains": leaf()},
            lambda: (
                {"type": "array", "items": inner(), "uniqueItems": True} | sometimes(minItems=2)
            ),
            lambda: {"type": "object", "propertyNames": leaf()} | sometimes(minProperties=2),
            lambda: {"$ref": "#/$defs/shared"} if depth > 1 else leaf(),
        ]
        return rng.choice(kinds)()

    return {"$defs": {"shared": part(1)}} | part(2)
