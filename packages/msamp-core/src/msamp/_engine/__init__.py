"""Runs collectives. `entry.run` is the way in, and docs/architecture.md explains the terms."""
