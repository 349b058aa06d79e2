"""`python -m kvcalib`, which is also how torchrun starts it."""

from kvcalib.cli.main import main  # type: ignore[import-not-found, import-untyped]

main()
