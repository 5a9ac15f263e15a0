"""`python -m rtacoustic`."""

from rtacoustic.cli import main

if __name__ == "__main__":
    main()
