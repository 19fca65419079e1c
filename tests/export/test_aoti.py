"""AOTInductor packages, against the `fused` .pte of the same model."""

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib.metadata import PackageNotFoundError
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import nibblelm
from nibblelm import _native
from nibblelm.artifact.reader import Artifact
from nibblelm.artifact.rebuild import quantize_flag
from nibblelm.cli import main
from nibblelm.errors import NibbleError
from nibblelm.export import export_model
from nibblelm.quant.recipe import Recipe, Scheme, parse_recipe
from nibblelm.runtime.programs import aoti
from nibblelm.runtime.programs.loading import load_program
from nibblelm.runtime.programs.program import Pools, Step
from tests.faults import check_fidelity
from tests.tiny import WORDS, make_hf_model

compiled = pytest.mark.real_model
OPTIONS = ["--quantize", "int8", "--dtype", "fp16", "--calibrate", "off", "--max-seq-length", "512"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return make_hf_model(tmp_path_factory.mktemp("tiny"), attention_bias=True)


def exported(checkpoint, flag, path):
    assert main(["export", str(checkpoint), *OPTIONS, "--no-check", flag, str(path)]) == 0
    return path


@pytest.fixture(scope="module")
def sources():
    """What Inductor generated for `pt2`, with the commands that compiled it."""
    return []


@pytest.fixture(scope="module")
def pt2(checkpoint, tmp_path_factory, sources):
    from torch import _inductor

    def aot_compile(*args, real=_inductor.aot_compile, **options):
        built = real(*args, **options)
        sources.extend(Path(name).read_text() for name in built if name.endswith(".cpp"))
        return built

    path = tmp_path_factory.mktemp("package") / "model.pt2"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_inductor, "aot_compile", aot_compile)
        return exported(checkpoint, "--output-aoti-package-path", path)


@pytest.fixture(scope="module")
def pte(checkpoint, pt2):
    return exported(checkpoint, "--output-pte-path", pt2.with_suffix(".pte"))


@compiled
@pytest.mark.parametrize(("count", "threads"), [(1, 1), (2, 2), (257, 1), (500, 2)])
def test_logits_are_the_ptes_bit_for_bit(pt2, pte, count, threads):
    tokens = np.random.default_rng(count).integers(384, size=count).tolist()
    expected = nibblelm.load(pte, threads=1).logits(tokens)
    np.testing.assert_array_equal(nibblelm.load(pt2, threads=threads).logits(tokens), expected)


@compiled
@pytest.mark.slow
def test_a_calibrated_package_has_the_ptes_logits_too(export, checkpoint, tmp_path):
    (text := tmp_path / "text.txt").write_text(WORDS * 40, encoding="utf-8")
    pte, pt2 = (
        nibblelm.load(export(checkpoint, calibrate=text, backend=backend), threads=1)
        for backend in ("fused", "aoti")
    )
    assert {"encoding:int4i", "operator:linear_v2"} <= set(pt2.manifest.features)
    np.testing.assert_array_equal(pt2.logits(list(range(50))), pte.logits(list(range(50))))


@compiled
def test_batches_with_shared_prefixes_and_steps_without_logits_match_the_pte(pt2, pte):
    prompts = [[7] * 300 + [8], [7] * 45 + [9], [5], [7] * 300 + [6, 6]]

    def replies(path):
        done = nibblelm.load(path, threads=1).generate_many(prompts, max_new_tokens=9, seed=0)
        return [completion.token_ids for completion in done]

    assert replies(pt2) == replies(pte)


@compiled
def test_inductor_generated_no_code_that_copies_the_cache_or_needs_this_cpu(pt2, sources):
    code = "".join(sources)
    assert "Compile cmd" in code
    assert not re.search(r"cpp_fused|aoti_torch_(clone|copy_)|-march|-mavx", code)


def paths_in(folder):
    """This machine's paths in the folder's files, and in the members of those that are archives."""
    places = (Path.home(), Path.cwd(), sys.prefix, sys.base_prefix, tempfile.gettempdir())
    contents = {path.name: path.read_bytes() for path in folder.iterdir()}
    for path in filter(zipfile.is_zipfile, folder.iterdir()):
        with zipfile.ZipFile(path) as archive:
            contents |= {name: archive.read(name) for name in archive.namelist()}
    marks = [os.fsencode(f"{place}/") for place in places] + [b"site-packages", b".nibblelm-"]
    return [(name, mark) for name, content in contents.items() for mark in marks if mark in content]


@compiled
def test_a_package_holds_no_path_of_this_machine(pt2):
    assert paths_in(pt2.parent) == []


@pytest.mark.real_model
@pytest.mark.parametrize("backend", ["fused", "xnnpack"])
def test_a_pte_and_its_side_files_hold_no_path_of_this_machine(export, checkpoint, backend):
    assert paths_in(export(checkpoint, backend=backend).parent) == []


@compiled
def test_the_docs_example_runs_in_plain_torch_with_no_compiler(pt2, pte):
    page = (Path(__file__).parents[2] / "docs/python.md").read_text()
    example = page.partition("### In plain PyTorch")[2].split("```")[1].removeprefix("python")
    script = f"import sys; sys.modules['nibblelm'] = None\n{example}"
    environment = os.environ | {"PATH": "", "CXX": "absent", "OMP_NUM_THREADS": "2"}
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=pt2.parent, env=environment
    )
    tokens = json.loads(output)
    done = nibblelm.load(pte).generate(tokens[:3], max_new_tokens=8, temperature=0, ignore_eos=True)
    assert tokens[3:] == list(done.token_ids)


@compiled
def test_commands_take_a_package_with_no_compiler(pt2, pte, capfd, monkeypatch):
    monkeypatch.setenv("PATH", "")
    greedy = ["--prompt", "Once", "--temperature", "0", "--max-new-tokens", "8"]
    assert main(["generate", "--pte-path", str(pte), *greedy]) == 0
    expected = capfd.readouterr().out
    assert main(["generate", "--aoti-package-path", str(pt2), "--profile", *greedy]) == 0
    assert capfd.readouterr().out == expected
    assert main(["check", str(pt2), "--fidelity-only"]) == main(["inspect", str(pt2)]) == 0
    assert "trust" in capfd.readouterr().out


@compiled
def test_each_model_has_its_own_kernels_and_leaves_no_files(pt2, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    fastest = nibblelm.load(pt2, threads=1)
    monkeypatch.setenv("NIBBLELM_KERNELS", "portable")
    portable = nibblelm.load(pt2, threads=1)
    assert (fastest.kernels, portable.kernels) == (_native.supported_kernels()[0], "portable")
    assert not list(tmp_path.iterdir())
    del portable
    assert np.isfinite(fastest.logits([1, 2])).all()
    monkeypatch.setenv("NIBBLELM_KERNELS", "abacus")
    with pytest.raises(NibbleError, match=r"NIBBLELM_KERNELS.*abacus"):
        nibblelm.load(pt2)


@compiled
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": [384]}, "a token is 384"),
        ({"page_tables": [[1]]}, "a page is 1"),
        ({"logit_rows": [1]}, "a row is 1"),
    ],
)
def test_a_bad_step_is_an_error_that_the_program_survives(pt2, change, message):
    program = load_program(Artifact.open(pt2), 1)
    program.allocate_cache(Pools(1))
    step = Step([3], [0], [0], [[0]], [0])
    expected = np.array(program.step(step))
    with pytest.raises(NibbleError, match=message):
        program.step(step._replace(**change))
    np.testing.assert_array_equal(program.step(step), expected)


@compiled
@pytest.mark.parametrize(
    ("module", "name", "value"),
    [(platform, "machine", "s390x"), (platform, "system", "Haiku"), (aoti, "version", "2.99.0")],
)
def test_another_platform_is_refused_with_the_command_that_rebuilds(
    pt2, checkpoint, tmp_path, monkeypatch, module, name, value
):
    with monkeypatch.context() as patch, pytest.raises(NibbleError, match=value) as refusal:
        patch.setattr(module, name, lambda *_: value)
        nibblelm.load(pt2)
    _, *command, flag, output = shlex.split(str(refusal.value).splitlines()[-1])
    assert (flag, output) == ("--output-aoti-package-path", pt2.name)

    monkeypatch.chdir(checkpoint.parent)  # a file names its checkpoint, but not where that lay
    assert main([*command, "--no-check", "--output-pte-path", str(tmp_path / "again.pte")]) == 0
    again, first = (Artifact.open(path).manifest for path in (tmp_path / "again.pte", pt2))
    assert (again.recipe, again.default_context) == (first.recipe, 512)


def test_every_recipe_can_be_spelled_as_a_flag():
    schemes = [None, Scheme(4, 32), Scheme(8, None)]
    recipes = [Recipe(*parts) for parts in product(schemes, repeat=3)]
    for recipe in [*recipes, parse_recipe("quality")]:
        stored = recipe.as_json()
        assert parse_recipe(quantize_flag(stored), bits=stored["bits_per_weight"]) == recipe


@compiled
def test_a_missing_torch_is_named(pt2, monkeypatch):
    def absent(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr(aoti, "version", absent)
    with pytest.raises(NibbleError, match=r"pip install torch==2\."):
        nibblelm.load(pt2)


@compiled
def test_a_missing_compiler_is_named_before_the_model_is_opened(tmp_path):
    from torch._inductor import config

    with config.patch({"cpp.cxx": ("absent",)}), pytest.raises(NibbleError, match=r"C\+\+ comp"):
        export_model(tmp_path / "no-model", tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())


@compiled
def test_damaged_code_is_never_run(pt2, tmp_path):
    content, path = bytearray(pt2.read_bytes()), tmp_path / "damaged.pt2"
    content[content.index(b"\x7fELF") + 50_000] ^= 1
    path.write_bytes(content)
    assert [verdict.name for verdict in check_fidelity(path).failures] == ["checksums"]
    with pytest.raises(NibbleError, match=r"damaged.*checksum"):
        nibblelm.load(path)
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(NibbleError, match="truncated"):
        nibblelm.load(path)


@compiled
def test_a_package_under_another_name_is_not_run(pt2, tmp_path):
    with pytest.raises(NibbleError, match="holds native code"):
        nibblelm.load(shutil.copy(pt2, tmp_path / "model.pte"))


@pytest.mark.parametrize("command", ["generate", "check", "bench"])
def test_a_package_on_the_hub_is_neither_fetched_nor_run(command, capfd, monkeypatch):
    monkeypatch.setattr("nibblelm.store.downloads.download_artifact", None)
    assert main([command, "hf:owner/repo/model.PT2"]) == 1
    assert "nibblelm download hf:owner/repo/model.PT2" in capfd.readouterr().err


@pytest.mark.parametrize(("backend", "name"), [("aoti", "m.pte"), ("xnnpack", "m.pt2")])
def test_a_name_that_belies_the_back_end_is_refused(tmp_path, backend, name):
    with pytest.raises(NibbleError, match=r"\.pt2"):
        export_model(tmp_path / "no-model", tmp_path / name, backend=backend)
