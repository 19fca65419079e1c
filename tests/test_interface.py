"""What later releases must keep: Python names and arguments, commands, flags, routes, the C header.

interface.txt has a line for each promise. A line changes only with a step in CHANGELOG.md.
"""

import inspect
import re
from dataclasses import fields
from pathlib import Path

import pytest

import nibblelm
import nibblelm.export
from nibblelm.cli import COMMANDS, build_parser
from nibblelm.options import Options
from nibblelm.server.app import create_app
from nibblelm.server.schemas import ROUTES
from nibblelm.server.settings import Settings
from nibblelm.text.tools.calls import ToolCall

NATIVE = Path(__file__).parents[1] / "native"
PROMISED = set(Path(__file__).with_name("interface.txt").read_text().splitlines())


def arguments(name, function):
    """A line each, so that a new keyword leaves the old lines alone."""
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        marks = {argument.KEYWORD_ONLY: "*, ", argument.VAR_KEYWORD: "**"}
        text = marks.get(argument.kind, "_, " * place) + argument.name
        if argument.default is not argument.empty:
            text += "=..." if callable(argument.default) else f"={argument.default!r}"
        yield f"{name}({text})"


def members(name, instance):
    if isinstance(instance, tuple):
        yield f"{name} = ({', '.join(instance._fields)})"
        return
    for member in dir(instance):
        if not member.startswith("_"):
            yield f"{name}.{member}"
            if inspect.ismethod(value := getattr(instance, member)):
                yield from arguments(f"{name}.{member}", value)


def python_names(model):
    for module in (nibblelm, nibblelm.export):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield name
            if inspect.isfunction(value) or value is nibblelm.export.ModelSource:
                yield from arguments(name, value)
            elif issubclass(value, Exception):
                yield f"{name} < {value.__base__.__name__}"
    if nibblelm.__version__:
        yield "nibblelm.__version__"
    yield from (f"AsyncStream.{it}" for it in vars(nibblelm.AsyncStream) if it[0] != "_")
    error = nibblelm.PromptTooLongError("", 1, 2)
    own = {*dir(error)} - {*dir(Exception)}
    yield from (f"PromptTooLongError.{it}" for it in own if it[0] != "_")
    yield from (f"option {option.name}={option.default!r}" for option in fields(Options))

    stream = model.stream([1], max_new_tokens=4, logprobs=1, ignore_eos=True, seed=0)
    part, *_ = stream.parts()
    report = nibblelm.check(Path(__file__).parent / "fixtures/format1/fused.pte", max_probes=1)
    for name, instance in {
        "Model": model,
        "Model.drafts": model.drafts,
        "Stream": stream,
        "Stream.parts()[0]": part,
        "Completion": stream.completion,
        "Completion.timings": stream.completion.timings,
        "Completion.logprobs[0]": stream.completion.logprobs[0],
        "Completion.tool_calls[0]": ToolCall("f", {}),
        "Report": report,
        "Report.verdicts[0]": report.verdicts[0],
        "Manifest": model.manifest,
        "Manifest.text": model.manifest.text,
        "Manifest.matrices[0]": model.manifest.matrices[0],
    }.items():
        yield from members(name, instance)


def commands_and_flags():
    root = build_parser()
    yield from (f"nibblelm {flag}" for flag in root._option_string_actions)
    (commands,) = root._subparsers._group_actions
    for name, parser in commands.choices.items():
        yield f"nibblelm {name}"
        for action in parser._actions if name in COMMANDS else ():
            if action.dest != "help":
                yield from (f"nibblelm {name} {usage}" for usage in usages(action))


def usages(action):
    if not action.option_strings:
        yield f"[{action.metavar}]" if action.nargs == "?" else action.metavar
    for flag in action.option_strings:
        if action.nargs == 0:
            yield flag
        else:
            default = "" if action.default is None else f" (default: {action.default})"
            yield from (f"{flag} {value}{default}" for value in action.choices or ["VALUE"])


def routes(model):
    for route in create_app(model, None, Settings(), is_local=True).routes:
        yield from (f"{method} {route.path}" for method in route.methods)
    for path, request in ROUTES.items():
        yield from (f"POST {path} {field}" for field in request.__struct_encode_fields__)


def c_header():
    """Declarations, constants, and each field with its place, which the ABI depends on."""
    header = re.sub(r"/\*.*?\*/", "", (NATIVE / "include/nibblelm.h").read_text(), flags=re.S)
    yield from (f"C {it}" for it in re.findall(r"#define (NIBBLELM_\w+ \(.*)", header))
    code = " ".join(re.sub(r"#.*", "", header).split())
    yield from (f"C {it}" for it in re.findall(r"NIBBLELM_\w+ = \d+", code))
    yield from (f"C {it}" for it in re.findall(r"(?:NIBBLELM_API|typedef) ([^;{]*\));", code))
    for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", code):
        for place, field in enumerate(body.split(";")[:-1]):
            yield f"C {name}[{place}]{field}"


def runner_flags():
    source = (NATIVE / "run/arguments.cpp").read_text()
    return (f"nibblelm-run {flag}" for flag in re.findall(r'"(--[a-z-]+)"', source))


@pytest.fixture(scope="module")
def model(tiny_artifact):
    return nibblelm.load(tiny_artifact, threads=1, speculate=True)


def test_every_promise_is_kept(model):
    offered = {*python_names(model), *commands_and_flags(), *routes(model)}
    offered |= {*c_header(), *runner_flags()}
    assert sorted(PROMISED - offered) == []


def test_nothing_looks_public_by_accident(model):
    """Make what this finds private, or document it and add its lines to interface.txt."""
    assert sorted({*python_names(model), *c_header()} - PROMISED) == []
