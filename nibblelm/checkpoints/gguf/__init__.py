"""llama.cpp's file format. `parts` is light enough for the command line, and the rest is not."""
