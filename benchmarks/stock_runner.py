"""Run two xnnpack .pte files in turn in ExecuTorch's own TextLLMRunner, and compare their speed."""

import os
import statistics
import sys
import time
from argparse import ArgumentParser

from executorch.extension.pybindings import portable_lib  # isort: skip
import executorch.extension.llm.custom_ops.custom_ops
import executorch.kernels.quantized  # noqa: F401
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner


def measure(runner: TextLLMRunner, prompt: str, new_tokens: int) -> tuple[float, float]:
    """Tokens a second, in prefill and in decode."""
    config = GenerationConfig(echo=False, max_new_tokens=new_tokens, temperature=0)
    times, counts = [], []
    runner.reset()
    start = time.perf_counter()
    runner.generate(
        prompt,
        config,
        lambda _: times.append(time.perf_counter()),
        lambda stats: counts.append(stats.num_prompt_tokens),
    )
    if len(times) < new_tokens:
        sys.exit(f"The model stopped after {len(times)} tokens. Lower --new-tokens.")
    return counts[0] / (times[0] - start), (len(times) - 1) / (times[-1] - times[0])


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs=2, metavar="FILE")
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--count-to", type=int, default=66, help="the prompt counts up to this")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, help="default: ExecuTorch's choice")
    args = parser.parse_args()
    if args.threads:
        portable_lib._unsafe_reset_threadpool(args.threads)  # safe before any model is loaded

    report = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the runner prints all that it generates
    prompt = "".join(f"{number}, " for number in range(1, args.count_to + 1))
    runners = [TextLLMRunner(file, args.tokenizer) for file in args.files]
    _warm_up, *rounds = (
        [measure(runner, prompt, args.new_tokens) for runner in runners]
        for _ in range(args.rounds + 1)
    )
    for index, phase in enumerate(("prefill", "decode")):
        pairs = [(first[index], second[index]) for first, second in rounds]
        first, second = map(statistics.median, zip(*pairs, strict=True))
        ratios = [first / second for first, second in pairs]
        print(
            f"{phase}: {first:,.0f} and {second:,.0f} tokens a second, a ratio of "
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            file=report,
        )


if __name__ == "__main__":
    main()
