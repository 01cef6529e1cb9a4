"""What is asked of a model: each parameter's role, and when its traffic is exact."""
