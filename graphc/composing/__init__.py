"""How a composition's model is built, nested in another, cut down and described."""
