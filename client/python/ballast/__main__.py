import argparse

from ballast import __version__

parser = argparse.ArgumentParser(
    prog="python -m ballast", description="A library. The command line is the program `ballast`."
)
parser.add_argument("--version", action="version", version=__version__)
parser.parse_args()
parser.print_help()
