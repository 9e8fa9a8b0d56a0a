#!/usr/bin/env python3
"""Sets up Pie Workbench in `.venv` and starts it. Needs only the standard library.

python3 start.py [ARGS]                            runs `pie-workbench ARGS`
python3 start.py test [PYTEST ARGS]                runs the tests
python3 start.py rebuild [cpu|cuda|metal|vulkan]   installs llama.cpp and torch for another backend
"""

import sys

if __name__ == "__main__":
    if sys.version_info < (3, 8):  # noqa: UP036  (too old even to list what else is missing)
        sys.stderr.write(
            "Pie Workbench needs Python 3.11 or newer; this is " + sys.version.split()[0] + ".\n"
        )
        sys.exit(2)

    from bootstrap.main import main

    sys.exit(main(sys.argv[1:]))
