"""Decides how a step is computed: kernels, layouts, loop nests, threads and memory. No LLVM."""
