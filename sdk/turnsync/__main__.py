"""`python -m turnsync`."""

from turnsync.cli import main

if __name__ == "__main__":
    main()
