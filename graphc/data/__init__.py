"""Reads and checks the data that users hold, once for every path, and cuts it into minibatches.

`reading` turns what was given into arrays by name, a `Schema` checks those into a `Dataset`, and a
`Sampler` says which of its examples each step takes.
"""
