"""Where PyTorch computes: the eager model, the float reference and calibration.

The decoder computes wherever its residual stream lies, and brings each weight there as it is used.
What needs float64, a matrix factorization or a seeded generator stays on the CPU: Apple's GPUs lack
the first and some of the second, and each device draws other numbers.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nibblelm.errors import NibbleError

CPU = torch.device("cpu")


def choose_device(name: str | None) -> torch.device:
    """`fast` is a GPU if there is one, and None the CPU."""
    name = "cpu" if name is None else name.lower()
    if name == "cpu":
        return CPU
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    gpus += ["mps"] if torch.backends.mps.is_available() else []
    if name == "fast":
        return torch.device(gpus[0]) if gpus else CPU
    if ("cuda:0" if name == "cuda" else name) not in gpus:
        raise NibbleError(
            f"There is no device {name!r} here: PyTorch {torch.__version__} finds only "
            f"{', '.join(['cpu', *gpus])}. Choose from those, or install a build of PyTorch "
            "that supports your GPU."
        )
    return torch.device(name)


@contextmanager
def memory_of(device: torch.device, what: str) -> Iterator[None]:
    """Turn a failed allocation into a message that ends with `what`."""
    try:
        yield
    except RuntimeError as error:
        if "memory" not in str(error):  # only CUDA's failure has a type of its own
            raise
        raise NibbleError(f"The device {device} has too little memory for {what}.") from None
