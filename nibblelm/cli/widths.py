"""Where the bits of a file with mixed widths went."""

from collections import defaultdict
from collections.abc import Iterator

from nibblelm.artifact.manifest import Manifest, StoredMatrix, ranges_in
from nibblelm.cli.output import megabytes


def width_rows(manifest: Manifest) -> Iterator[tuple[str, str]]:
    """For each table and each kind of linear. Nothing, if all have one encoding."""
    if len({it.encoding for matrix in manifest.matrices for it in ranges_in(matrix)}) == 1:
        return
    kinds = defaultdict[str, list[StoredMatrix]](list)
    for matrix in manifest.matrices:
        kinds[matrix.name.rpartition(".")[2]].append(matrix)

    for kind, matrices in kinds.items():
        size, weights = (
            sum(it.bytes for it in matrices),
            sum(it.rows * it.columns for it in matrices),
        )
        yield f"Bits in {kind}", f"{8 * size / weights:.2f} a weight, {megabytes(size)}"
        if matrices[0].name != kind:
            yield "", "by layer: " + " ".join(_width(it.encoding) for it in matrices)
        first = 0
        for it in matrices[0].ranges:
            yield "", f"token ids {first:,} to {first + it.rows - 1:,}: {_width(it.encoding)}"
            first += it.rows


def _width(encoding: str) -> str:
    return "".join(filter(str.isdigit, encoding))
