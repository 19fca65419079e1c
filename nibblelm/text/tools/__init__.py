"""Tool calls: showing a model its tools, and reading and constraining the calls it writes."""
