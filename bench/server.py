"""The server under load. The clients are in bench/load, in C++, so that they leave it the cores."""

import os
import sys

if __name__ == "__main__":
    os.execvp("ballast-bench-server", ["ballast-bench-server", *sys.argv[1:]])
