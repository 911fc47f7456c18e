"""What graphc refuses to build or load. Each limit lies well above real use."""

MAX_OPERATIONS = 250_000
"""Primitive ops in one composition, with nested ones written out. A dense layer has about six."""

MAX_NESTING = 16
"""Loops and branches inside one another."""

MAX_RANK = 16
"""Axes of one value."""

MAX_ELEMENTS = 2**31 - 1
"""Elements of one weight, or of one example's value with each ragged axis counted as 1."""

MAX_PLANNED_BYTES = 2**40
"""The weights and all of one example's values together, counted in the same way."""
