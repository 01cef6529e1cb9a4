"""`python -m msamp`, which is also how torchrun starts the command."""

from msamp._cli import main

if __name__ == "__main__":
    raise SystemExit(main())
