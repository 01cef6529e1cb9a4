"""Callbacks for trainers. Each module imports its framework, and core imports none of them."""
