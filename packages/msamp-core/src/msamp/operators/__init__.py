"""MS-AMP's import paths."""
