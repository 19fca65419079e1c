"""Steps over many sequences: scheduling, the KV cache, sampling and speculative decoding."""
