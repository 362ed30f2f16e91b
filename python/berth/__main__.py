"""`python -m berth` is the command, for an environment that is not on the path."""

import os
import sys

from ._command import executable

if __name__ == "__main__":
    os.execv(executable(), [executable(), *sys.argv[1:]])
