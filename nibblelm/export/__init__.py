"""From a checkpoint to an artifact. This package needs the `export` extra."""

from nibblelm.export.upstream import hide_upstream_warnings
from nibblelm.extras import EXPORTER, require_extra
from nibblelm.models.source import ModelSource

require_extra("nibblelm.export", "export", *EXPORTER)
hide_upstream_warnings()

from nibblelm.export.pipeline import export_model  # noqa: E402 (some come as it is imported)

__all__ = ["ModelSource", "export_model"]
