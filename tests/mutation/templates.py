"""Pieces of hostile chat templates."""

FRAGMENTS = ["{{", "}}", "{%", "%}", "(" * 500, "9" * 5000, "\0", "__class__", " * 99999999", "|"]


def _doubled(start, step):
    return (
        f"{{% set n = namespace(x={start}) %}}"
        f"{{% for _ in range(99) %}}{{% set n.x = {step} %}}{{% endfor %}}{{{{ n.x }}}}"
    )


_FOR_EVER = (
    "{% for a in r %}{% for b in r %}{% for c in r %}BODY{% endfor %}{% endfor %}{% endfor %}"
)
_FOR_EVER = "{% set r = range(99999) %}{% set s = 'a' * 900000 %}" + _FOR_EVER

# Each would take hours or many gigabytes, or overflow a stack.
RUNAWAYS = [
    _FOR_EVER.replace("BODY", ""),
    _FOR_EVER.replace("BODY", "{{ s }}"),
    "{% set all %}" + _FOR_EVER.replace("BODY", "{{ s[1:] }}") + "{% endset %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "{% if 1 %}" * 300 + "{% endif %}" * 300,
    *(_doubled("'a'", step) for step in ("n.x + n.x", "n.x ~ n.x", "'%s%s' % (n.x, n.x)")),
    *(_doubled("[]", step) for step in ("[n.x, n.x]", "{1: n.x, 2: n.x}", "dict(a=n.x, b=n.x)")),
    _doubled("3", "n.x * n.x"),
    *(
        f"{{{{ {expression} }}}}"
        for expression in (
            "'a' * 10**10",
            "[0] * 10**10",
            "9 ** (9 ** 12)",
            "7 | round(-9999999999)",
            "'a' | center(9999999999)",
            "'a'.ljust(9999999999)",
            "'%9999999999d' % 1",
            "'%*d' % (9999999999, 1)",
            "'{:>9999999999}'.format(1)",
            "'{:{}}'.format(1, 9999999999)",
            "('a' * 99999).replace('a', 'b' * 99999)",
            "('a' * 99999) | replace('a', 'b' * 99999)",
            "('a' * 99999).join('b' * 99999)",
            "range(99999) | map('string') | join('b' * 99999)",
            "range(99999) | map('center', 900000) | list",
            "('a\n' * 99999) | indent(99999)",
            "range(99999) | list | tojson(indent=99999)",
            "[0] | batch(9999999999, 0) | list",
            "[0] | slice(9999999999) | list",
            "lipsum(9999999999)",
        )
    ),
]
