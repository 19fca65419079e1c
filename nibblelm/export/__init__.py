"""From a checkpoint to an artifact. This package needs the `export` extra."""

from nibblelm.export.pipeline import export_model
from nibblelm.models.source import ModelSource

__all__ = ["ModelSource", "export_model"]
