"""ExecuTorch's own tokenizer, run as a script: it logs freely, and aborts on some files.

It reads [kind, path, [[text, BOS count], ...]] as JSON, and its last line is each text's ids.
"""

import json
import sys

if __name__ == "__main__":
    from pytorch_tokenizers import CppHFTokenizer, CppSPTokenizer

    kind, path, prompts = json.load(sys.stdin)
    tokenizer = CppHFTokenizer() if kind == "huggingface" else CppSPTokenizer()
    tokenizer.load(path)
    print(f"\n{json.dumps([tokenizer.encode(text, bos, 0) for text, bos in prompts])}")
