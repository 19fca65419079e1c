"""The file format, which is read and written here and nowhere else. docs/format.md specifies it."""
