"""`msamp.enable` and its fronts, and finding the wrappers that a switch applies to."""
