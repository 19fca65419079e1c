"""From a checkpoint to an artifact. This package needs the `export` extra."""

from nibblelm.checkpoints.source import ModelSource
from nibblelm.export.warning_filters import hide_upstream_warnings
from nibblelm.extras import EXPORTER, importing_extra

hide_upstream_warnings()  # first, since some come as the packages are imported
with importing_extra("nibblelm.export", "export", *EXPORTER):
    from nibblelm.export.pipeline import export_model

__all__ = ["ModelSource", "export_model"]
