"""The licence that a model's card states."""

from huggingface_hub import metadata_load

from nibblelm.checkpoints.download import ModelFiles, printable

_MOST_CHARACTERS = 200  # a licence is named there, and not quoted


def read_license(files: ModelFiles) -> str | None:
    """From the front matter of README.md. A card that cannot be had or read states none."""
    try:
        path = files.find_unless_offline("README.md")
        card = (path and metadata_load(path)) or {}
    except Exception:  # the YAML parser has many kinds of error, and none should stop an export
        return None
    return license_of(card.get("license"), card.get("license_name"))


def license_of(stated: object, other_name: object) -> str | None:
    """`stated` is a name or a list of them, in which "other" stands for `other_name`."""
    names = [
        other_name or name if name == "other" else name
        for name in (stated if isinstance(stated, list) else [stated])
    ]
    text = ", ".join(name.strip() for name in names if isinstance(name, str))
    return printable(text[:_MOST_CHARACTERS]) or None
