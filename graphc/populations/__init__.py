"""Running and training many members of one graph at once.

Whatever a composition has one of, a population has an array of, with members on axis 0. The files
here mirror those of `data`, `driver` and `learning`, whose programs they hand to an `Ensemble`.
"""
