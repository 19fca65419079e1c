"""ExecuTorch's own tokenizer, run as a script: it logs freely, and aborts on some files.

It reads [path, [[text, BOS count], ...], [token, ...]] as JSON. Its last line has each text's
ids, or null where it fails, and then each token's bytes in hex.
"""

import json
import sys
from typing import Any


def _encode(tokenizer: Any, text: str, num_bos: int) -> list[int] | None:
    try:
        return list(tokenizer.encode(text, num_bos, 0))
    except RuntimeError:
        return None


def _decode(tokenizer: Any, token: int) -> bytes:
    try:
        return str(tokenizer.decode(token)).encode()
    except UnicodeDecodeError as error:  # part of a character, which the binding cannot return
        return error.object
    except RuntimeError:
        return b""


if __name__ == "__main__":
    from pytorch_tokenizers import CppHFTokenizer, CppSPTokenizer

    path, prompts, tokens = json.load(sys.stdin)
    stock = CppHFTokenizer() if path.endswith(".json") else CppSPTokenizer()
    stock.load(path)
    ids = [_encode(stock, text, num_bos) for text, num_bos in prompts]
    print(f"\n{json.dumps([ids, [_decode(stock, token).hex() for token in tokens]])}")
