"""Compiles LLVM IR, loads it, and runs it on the process's threads."""
