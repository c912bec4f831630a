"""The `guanaco` command, which is a native program in this package."""

import os
import signal
import sys

from guanaco import COMMAND


def main() -> None:
    # Python ignores these, and the programs under `guanaco run` would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(COMMAND, ["guanaco", *sys.argv[1:]])


if __name__ == "__main__":
    main()
