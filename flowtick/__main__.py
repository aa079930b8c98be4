"""`python -m flowtick` is the `flowtick` command."""

from flowtick.cli import main

if __name__ == "__main__":
    main()
