"""Hiding what torch, torchao and ExecuTorch say about each other, which no user can mend."""

import logging
import warnings


def hide_upstream_warnings() -> None:
    """The filters are process-wide, so each names one message."""
    _hide_log("torchao", "Failed to load")  # its CUDA kernels, beside a torch for the CPU
    _hide_log("torch.utils._pytree", "is an Enum subclass")  # torchao uses an old API
    warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # so does ExecuTorch


def _hide_log(logger: str, words: str) -> None:
    logging.getLogger(logger).addFilter(lambda record: words not in record.getMessage())
