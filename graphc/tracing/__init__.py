"""What the public ops share as they record the per-example IR."""
