"""``python -m hpctensor`` is the ``hpctensor`` command."""

import sys

from hpctensor.cli import main

if __name__ == "__main__":
    sys.exit(main())
