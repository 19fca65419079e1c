"""Finding a model, and reading any layout of it as a spec and named tensors."""
