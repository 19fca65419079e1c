"""ExecuTorch's own runtime, in a process that imports nothing of nibblelm's."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path


def run_stock(*jobs):
    """Each job is the name of a function below and then its arguments."""
    with tempfile.NamedTemporaryFile() as results:
        request = json.dumps(jobs, default=str).encode()
        command = [sys.executable, "-P", __file__, results.name]
        done = subprocess.run(command, input=request, capture_output=True)
        assert done.returncode == 0, done.stderr.decode(errors="replace")
        return json.load(results)


def logits(path, calls):
    """The logits after each (tokens, position)."""
    import torch
    from executorch.runtime import Runtime

    forward = Runtime.get().load_program(path).load_method("forward")
    return [
        forward.execute([torch.tensor([tokens]), torch.tensor([position])])[0][0].tolist()
        for tokens, position in calls
    ]


def reply(app_path, message, max_new_tokens):
    """The greedy reply's pieces, from nothing but what an app is given."""
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    folder, app = Path(app_path).parent, json.loads(Path(app_path).read_text())
    runner = TextLLMRunner(str(folder / app["model"]), str(folder / app["tokenizer"]))
    config = GenerationConfig(
        echo=False, max_new_tokens=max_new_tokens, temperature=0, num_bos=app["num_bos"]
    )
    markers, pieces = app["turns"]["first_user"], []
    runner.generate(markers["before"] + message + markers["after"], config, pieces.append)
    return pieces


if __name__ == "__main__":
    # These register the stock operators, as linking their libraries does in an app.
    import executorch.extension.pybindings.portable_lib  # isort: skip
    import executorch.extension.llm.custom_ops.custom_ops
    import executorch.kernels.quantized  # noqa: F401

    answers = [globals()[name](*arguments) for name, *arguments in json.load(sys.stdin)]
    assert not any(name.startswith("nibblelm") for name in sys.modules)
    Path(sys.argv[1]).write_text(json.dumps(answers))
