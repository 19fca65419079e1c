"""From a checkpoint to an artifact. This package needs the `export` extra."""

from nibblelm.export.pipeline import export_model

__all__ = ["export_model"]
