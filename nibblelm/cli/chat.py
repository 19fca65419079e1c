"""Talk with a model, on a terminal or through a pipe."""

import signal
import sys
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext

from nibblelm.cli import flags, inputs, profile, target
from nibblelm.cli.chat_input import piped_lines, typed_lines
from nibblelm.cli.output import notify
from nibblelm.errors import NibbleError

USAGE = "TARGET [options]"
EXAMPLES = """\
  nibblelm chat smollm2
  nibblelm chat smol.pte --system "Answer in one sentence." --prompt "Why is the sky blue?"
  printf 'My name is Ada.\\nWhat is my name?\\n' | nibblelm chat smol.pte --json
"""


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    flags.add_system(parser, "the system prompt (default: the template's own)")
    add("--prompt", metavar="TEXT", help="answer this message, with any piped text, and exit")
    add("--amnesia", action="store_true", help="answer each message without the earlier turns")
    add("--trace-cache", action="store_true", help="print the positions that each step writes")
    flags.add_json(parser, "each reply")
    profile.add_flag(parser)
    flags.add_template(parser)
    flags.add_sampling(parser)
    target.add_prompt_cache(parser)
    target.add_arguments(parser)


def run(args: Namespace) -> None:
    from nibblelm.chat.conversation import Conversation
    from nibblelm.cli.chat_session import COMMANDS, ChatSession, print_spans
    from nibblelm.runtime.model import responder_of

    options = flags.sampling_options(args) | flags.template_options(args)
    prompt = None if args.prompt is None else inputs.with_piped_text(args.prompt)
    system = flags.system_prompt(args)
    model = target.load(args)
    conversation = Conversation(model, system, amnesia=args.amnesia, **options)
    session = ChatSession(model, conversation, args.json, lambda: profile.reporting(args, model))
    # Here Ctrl-C ends only a reply, so SIGTERM can no longer pass for it.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("nibblelm: interrupted"))
    with responder_of(model).engine.watch(print_spans) if args.trace_cache else nullcontext():
        if prompt is not None:
            session.reply(prompt)
        elif sys.stdin.isatty():
            notify(
                f"Chatting with {model.manifest.model}. /help lists the commands, /bye leaves.\n"
            )
            session.converse(typed_lines(usage.split()[0] for usage in COMMANDS), is_typed=True)
        elif failures := session.converse(piped_lines(), is_typed=False):
            raise NibbleError(f"{failures:,} of the lines failed, as reported above.")
