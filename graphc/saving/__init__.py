"""Compositions as safetensors files. docs/file-format.md describes the layout."""
