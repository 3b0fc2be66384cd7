"""llama.cpp's file format, both ways. Import these modules late: they need the `gguf` extra."""
