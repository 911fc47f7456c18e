"""`learn`: its options, optimizers, loop and history.

A `Task` has the loss and the data, a `Learner` compiles the step, `Training` loops over blocks of
steps, and a `Stepper` takes each block in a backend.
"""
