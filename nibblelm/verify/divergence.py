"""How far one model's predictions are from another's. Rows are positions, and logs are natural."""

import numpy as np
from numpy.typing import NDArray


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """Log-probabilities along the last axis."""
    shifted = logits - logits.max(axis=-1, keepdims=True)
    total = np.exp(shifted).sum(axis=-1, keepdims=True, dtype=np.float64)
    result: NDArray[np.float32] = shifted - np.log(total).astype(np.float32)
    return result


def kl_divergence(
    reference: NDArray[np.float32], other: NDArray[np.float32]
) -> NDArray[np.float64]:
    """KL(reference ‖ other) of each row, from finite log-probabilities."""
    terms = np.exp(reference) * (reference - other)
    result: NDArray[np.float64] = terms.sum(axis=-1, dtype=np.float64)
    return result
