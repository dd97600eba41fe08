"""`python -m envtrack`: the command line, which shows this environment when no command is named."""

from envtrack.cli.main import main

main(default="snapshot")
