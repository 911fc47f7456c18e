"""The one driver for all execution modes: it turns calls into programs and feeds them data."""
