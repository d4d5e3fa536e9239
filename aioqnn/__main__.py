"""``python -m aioqnn`` is the ``aioqnn`` command."""

from aioqnn.cli import main

if __name__ == "__main__":
    main()
