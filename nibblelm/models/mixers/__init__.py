"""What a block may compute. Each mixer has a file here, and a lowering in each back end."""
