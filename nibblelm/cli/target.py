"""TARGET: the flags that say what to run, and the artifact that they come to."""

from __future__ import annotations

import shlex
from argparse import Action, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import nibblelm
from nibblelm.checkpoints.source import HUB_PREFIX, ModelSource
from nibblelm.cli import flags
from nibblelm.cli.export import prepare_to_export
from nibblelm.cli.output import EXPORT_LOG_SECONDS, notify, progress_bars
from nibblelm.errors import NibbleError
from nibblelm.extras import import_extra
from nibblelm.store import names

if TYPE_CHECKING:
    from nibblelm.runtime.model import Model

EXPORT_FLAGS = ("quantize", "dtype", "calibrate")


def add_arguments(parser: ArgumentParser) -> Action:
    """What to run, and with how many threads and how much memory. Returns TARGET's action."""
    add = parser.add_argument
    positional = add(
        "model",
        nargs="?",
        metavar="TARGET",
        help="an exported file, hf:OWNER/REPO/FILE, or a MODEL, which is exported on first use",
    )
    file = parser.add_mutually_exclusive_group().add_argument
    file("--pte-path", type=Path, metavar="FILE", help="an exported file; TARGET is then not used")
    file("--aoti-package-path", dest="pte_path", type=Path, metavar="FILE", help="likewise, a .pt2")
    add("--context", type=flags.positive, metavar="N", help="tokens to hold (default: the file's)")
    add("--cache-size", type=flags.positive, metavar="MB", help="the most memory for the KV cache")
    add(
        "--kv-cache",
        choices=["fp16", "int8"],
        help="fp16, or the faster and smaller int8",
    )
    drafts = parser.add_mutually_exclusive_group().add_argument
    drafts("--speculate", action=BooleanOptionalAction, help="speculative decoding, by lookup")
    drafts("--draft", metavar="ARTIFACT", help="speculative decoding, with this smaller model")
    flags.add_threads(parser)
    add("--eager", action="store_true", help="run a MODEL unquantized in PyTorch, to compare with")
    flags.add_device(parser, "PyTorch runs --eager or calibrates")
    add = parser.add_argument_group("for a MODEL", "As for `nibblelm export`.").add_argument
    add("--quantize", "--quant", metavar="RECIPE", help="default: int4")
    add("--dtype", help="for what stays in float (default: the checkpoint's)")
    add(
        "--calibrate",
        metavar="auto|off|FILE",
        help="default: auto, on fewer tokens above 500M parameters",
    )
    flags.add_source(parser, "Beside an exported file, no checkpoint is downloaded or opened.")
    return positional


def add_prompt_cache(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("prompt cache").add_argument
    add("--prompt-cache", metavar="DIR", help="keep prompts' prefixes here, for later runs")
    add("--prompt-cache-size", type=flags.positive, metavar="MB", help="its limit (default: 1000)")


def add_artifact(parser: ArgumentParser) -> None:
    """For the commands that take an exported file, and no MODEL."""
    parser.add_argument(
        "artifact", metavar="ARTIFACT", help="an exported file, or hf:OWNER/REPO/FILE"
    )
    flags.add_login(parser)
    flags.add_model_directory(parser)


def load(args: Namespace) -> Model:
    return load_with_path(args)[0]


def load_with_path(args: Namespace) -> tuple[Model, Path | None]:
    """Also the file that the model came from, which --eager has none of."""
    chat_template = flags.chat_template(args)  # first, since an export may take minutes
    loader, path = (_eager_loader(args), None) if args.eager else _file_loader(args)
    model = loader(
        threads=args.threads,
        context=args.context,
        cache_size=args.cache_size,
        chat_template=chat_template,
    )
    return model, path


def resolve(args: Namespace) -> Path:
    """The file to run, which is downloaded or exported first if need be."""
    if not (args.pte_path or args.model or args.checkpoint_path):
        raise flags.UsageError("name a TARGET: an exported file, or a model such as smollm2")
    if args.pte_path:
        name = str(args.pte_path)
    elif args.model and names.is_artifact(args.model):
        name = args.model
    else:
        return _exported(args)
    if flags.names_gpu(args) and not getattr(args, "reference", None):
        raise flags.UsageError(
            f"--device {args.device} cannot run {name}, since an exported file's kernels are for "
            "the CPU. Leave it out, or name the MODEL and add --eager"
        )
    if args.lora and not getattr(args, "reference", None):
        raise flags.UsageError(
            f"--lora cannot be added to {name}, which is already exported. Name the MODEL in its "
            "place, or merge the adapter with `nibblelm export MODEL --lora FOLDER`"
        )
    for flag in EXPORT_FLAGS:
        if getattr(args, flag) is not None:
            notify(f"--{flag} has no effect on {name}, which is already exported.")
    revision = None if getattr(args, "reference", None) else args.revision  # else the reference's
    return artifact(name, args, revision=revision)


def artifact(
    name: str, args: Namespace, *, to_run: bool = True, revision: str | None = None
) -> Path:
    source = ModelSource(
        revision=revision, hf_token=args.hf_token, model_directory=args.model_directory
    )
    if not name.startswith(HUB_PREFIX) or not names.is_artifact(name):
        if not Path(name).exists() and isinstance(names.locate(name), names.OnHub):
            raise NibbleError(
                f"{name} names a model, and this needs an exported file. `nibblelm export` makes "
                f"one, and `nibblelm where {shlex.quote(name)} --exports` lists those of first use."
            )
        source.refuse_revision(Path(name))
        return Path(name)

    from nibblelm.artifact.reader import Artifact, may_hold_code
    from nibblelm.store.downloads import download_artifact, find_download

    origin = names.hub_artifact(name)

    def needs_trust(reason: str) -> NibbleError:
        quoted = shlex.quote(name)
        return NibbleError(
            f"{name} {reason}, which could do anything that you can. If you trust "
            f"{origin.repo_id}, download it and run it by its path:\n"
            f"  nibblelm download {quoted}\n  nibblelm where {quoted}"
        )

    if to_run and may_hold_code(name):
        raise needs_trust("holds native code")
    path = find_download(origin, args.model_directory, revision) or download_artifact(
        origin, source
    )
    if to_run and Artifact.open(path).manifest.backend == "xnnpack":
        raise needs_trust("holds XNNPACK graphs that are run unchecked, and so may hide code")
    return path


def check_device(args: Namespace) -> None:
    """Refuse an absent GPU before anything is downloaded."""
    if flags.names_gpu(args):
        import_extra(f"--device {args.device}", "export", "torch")

        from nibblelm.models.device import choose_device

        choose_device(args.device)


def _file_loader(args: Namespace) -> tuple[Callable[..., Model], Path]:
    draft = None if args.draft is None else artifact(args.draft, args)
    # A profile is of one token at a time, unless speculation is asked for.
    speculate = bool(args.speculate) if getattr(args, "profile", False) else args.speculate
    path = resolve(args)
    loader = partial(
        nibblelm.load,
        path,
        kv_cache=args.kv_cache,
        speculate=speculate,
        draft=draft,
        prompt_cache=getattr(args, "prompt_cache", None),
        prompt_cache_size=getattr(args, "prompt_cache_size", None),
    )
    return loader, path


def _eager_loader(args: Namespace) -> Callable[..., Model]:
    if args.pte_path or (args.model and names.is_artifact(args.model)):
        raise flags.UsageError("--eager runs a MODEL such as smollm2, not an exported file")
    for flag in ("quantize", "calibrate", "kv-cache"):
        if getattr(args, flag.replace("-", "_")) is not None:
            raise flags.UsageError(f"--eager runs the float model. Leave out either it or --{flag}")
    for flag in ("speculate", "draft", "prompt-cache", "prompt-cache-size"):
        if getattr(args, flag.replace("-", "_"), None):
            raise flags.UsageError(
                f"--{flag} is for exported files. Leave out either it or --eager"
            )
    source = flags.model_source(args)
    import_extra("--eager", "export", "torch", "safetensors")

    from nibblelm.quant.recipe import parse_recipe
    from nibblelm.verify.eager import load_eager

    if parse_recipe(None, args.dtype).dtype not in (None, "fp32"):
        notify("--dtype has no effect on --eager, which computes in fp32.")
    return partial(load_eager, source, device=args.device)


def _exported(args: Namespace) -> Path:
    from nibblelm.store.exports import CachedExport

    check_device(args)
    if flags.names_gpu(args):
        notify(f"An exported model runs on the CPU. To run on {args.device}, add --eager.")
    source = flags.model_source(args)
    export = CachedExport(source, args.quantize, args.dtype, args.calibrate, args.device)
    if found := export.find():
        return found
    prepare_to_export(f"the first use of {names.full_name(export.origin)} exports it, which")
    with progress_bars(EXPORT_LOG_SECONDS) as progress:
        return export.make(notify, progress)
