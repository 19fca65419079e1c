"""What the operator of a server chooses."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    api_key: str | None = None
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    max_body_bytes: int = 4_000_000
    max_queue: int = 128  # requests, running or waiting
    defaults: Mapping[str, Any] = field(default_factory=dict)  # options, for requests without
    system: str | None = None  # the system prompt, for chats without
    model_file: Path | None = None  # None for --eager
