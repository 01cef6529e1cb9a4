"""What `msamp plan` calculates: a training step on a cluster that is not at hand."""
