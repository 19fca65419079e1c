"""What /v1/models says of the one model."""

import asyncio
import hashlib
import threading
import time
from concurrent.futures import Future
from io import BufferedReader
from pathlib import Path
from typing import Any

from nibblelm.runtime.model import Model


class ModelCard:
    """The file is hashed in the background, so only a request for the card may have to wait."""

    def __init__(self, model: Model, path: Path | None) -> None:
        self._fields = {
            "id": model.manifest.model,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "nibblelm",
            "max_model_len": model.context,
        }
        self._sha256: Future[str | None] = Future()
        self._sha256.set_running_or_notify_cancel()  # so that no waiter can cancel it
        if path is None:
            self._sha256.set_result(None)
        else:  # opened now, so a new file that is renamed over it is not taken for the served one
            threading.Thread(target=self._hash, args=[path.open("rb")], daemon=True).start()

    async def read(self) -> dict[str, Any]:
        return self._fields | {"sha256": await asyncio.wrap_future(self._sha256)}

    def _hash(self, file: BufferedReader) -> None:
        try:
            with file:
                self._sha256.set_result(hashlib.file_digest(file, "sha256").hexdigest())
        except OSError as error:
            self._sha256.set_exception(error)
