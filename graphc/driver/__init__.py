"""Takes a model's graph to a backend: builds programs, keeps them, and feeds them.

A `Query` is the part of a model that a call needs, a `BatchedQuery` makes programs of it, and a
`Compiled` holds one for a backend. All three are shared by compositions that have the same graph.
A `Runner` is one composition's session of a compiled program.
"""
