"""Local steps: islands of ranks train apart, and exchange the change of their weights."""
