"""Serve a model through OpenAI's API, with a chat page."""

import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import replace

from nibblelm.cli import flags, target
from nibblelm.cli.output import notify
from nibblelm.extras import require_extra
from nibblelm.server.settings import Settings

ALIASES = ("serve",)
USAGE = "TARGET [options]"
EXAMPLES = """\
  nibblelm server smollm2
  nibblelm server smol.pte --port 8080 --allow-origin http://localhost:5173
  nibblelm server smol.pte --host 0.0.0.0 --api-key "$KEY"
"""
KEY_VARIABLE = "NIBBLELM_API_KEY"


def add_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("server")
    add = group.add_argument
    add("--host", default=Settings.host, help="the address to listen on (default: %(default)s)")
    add("--port", type=port, default=8000, metavar="N", help="0 takes a free one (default: 8000)")
    key = group.add_mutually_exclusive_group().add_argument
    key(
        "--api-key",
        metavar="KEY",
        help=f"what clients must send (default: ${KEY_VARIABLE}; off loopback, else a new one)",
    )
    key("--no-api-key", action="store_true", help="let anyone who can reach the address call")
    add(
        "--allow-origin",
        type=origin,
        action="append",
        metavar="URL",
        help="a site whose pages may call, or * for any; may be repeated",
    )
    add(
        "--allow-host",
        type=host_name,
        action="append",
        metavar="NAME",
        help="a name to answer to, such as a proxy's; may be repeated",
    )
    add(
        "--max-queue",
        type=flags.positive,
        default=Settings.max_queue,
        metavar="N",
        help="the most requests, running or waiting (default: %(default)s)",
    )
    add(
        "--max-body-size",
        type=flags.positive,
        default=Settings.max_body_bytes // 10**6,
        metavar="MB",
        help="the largest request (default: %(default)s)",
    )
    add(
        "--log-level",
        type=str.lower,
        choices=["debug", "info", "warning", "error"],
        default="info",
        help="info logs each request, and warning only refusals (default: %(default)s)",
    )
    flags.add_system(parser, "the system prompt of chats that bring none")
    flags.add_template(parser)
    flags.add_sampling(parser)
    target.add_prompt_cache(parser)
    target.add_arguments(parser)


def port(text: str) -> int:
    if not 0 <= int(text) < 2**16:
        raise ArgumentTypeError(f"must be from 0 to 65535, not {text}")
    return int(text)


def origin(text: str) -> str:
    """As a browser writes it: in lower case, with no path and no default port."""
    site = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", site):
        raise ArgumentTypeError(f"must be like https://example.com:8443, or *, not {text!r}")
    return site.removesuffix(":443" if site.startswith("https:") else ":80")


def host_name(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+", text):
        raise ArgumentTypeError(f"must be a name with no scheme or port, not {text!r}")
    return text.lower()


def run(args: Namespace) -> None:
    sampling, template = flags.sampling_options(args), flags.template_options(args)
    api_key = os.environ.get(KEY_VARIABLE) if args.api_key is None else args.api_key
    if args.no_api_key and api_key:
        raise flags.UsageError(f"--no-api-key conflicts with {KEY_VARIABLE}. Leave one out")
    settings = Settings(
        host=args.host,
        api_key=None if args.no_api_key else api_key,
        allowed_origins=tuple(args.allow_origin or ()),
        allowed_hosts=tuple(args.allow_host or ()),
        max_body_bytes=args.max_body_size * 10**6,
        max_queue=args.max_queue,
        defaults=sampling | template,
        system=flags.system_prompt(args),
    )
    # An empty key is most likely an unset variable, and must not leave the server open.
    if settings.api_key is not None and not re.fullmatch("[!-~]+", settings.api_key):
        raise flags.UsageError(
            f"--api-key or {KEY_VARIABLE} must be ASCII with no spaces, and not empty"
        )
    require_extra("the server", "server", "fastapi", "uvicorn", "prometheus_client")

    from nibblelm.cli.server_log import start_logging
    from nibblelm.runtime.model import responder_of
    from nibblelm.server.serve import is_local, listen, serve

    with listen(args.host, args.port) as listener:  # first, since an export may take minutes
        model, path = target.load_with_path(args)
        settings = replace(settings, model_file=path)
        # A fault in the operator's own constraint or template shows now, not in clients' errors.
        responder_of(model).make_reply([0], sampling)
        if args.chat_template or settings.system:
            system = [{"role": "system", "content": settings.system}] if settings.system else []
            chat = [*system, {"role": "user", "content": "Hi"}]
            responder_of(model).prompts.encode(chat, **template)
        if settings.api_key is None and not (args.no_api_key or is_local(listener)):
            settings = replace(settings, api_key=f"sk-{os.urandom(24).hex()}")
            notify(f"Clients must send this API key: {settings.api_key}")
        address, number = listener.getsockname()[:2]
        url = f"http://[{address}]:{number}" if ":" in address else f"http://{address}:{number}"
        banner = f"Serving {model.manifest.model} at {url} (the API is under /v1). Ctrl-C stops it."
        start_logging(args.log_level)
        serve(model, listener, settings, on_ready=lambda: notify(banner))
