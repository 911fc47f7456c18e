"""Writes a plan as the text of LLVM IR. It decides nothing that `plan` could."""
