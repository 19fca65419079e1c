"""From a checkpoint to an artifact. This package needs the `export` extra."""

from nibblelm.export.upstream import hide_upstream_warnings
from nibblelm.extras import EXPORTER, importing_extra
from nibblelm.models.source import ModelSource

hide_upstream_warnings()  # first, since some come as the packages are imported
with importing_extra("nibblelm.export", "export", *EXPORTER):
    from nibblelm.export.pipeline import export_model

__all__ = ["ModelSource", "export_model"]
