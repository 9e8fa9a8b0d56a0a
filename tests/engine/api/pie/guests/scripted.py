"""Runs its first argument as the body of a function, so that one build of a guest serves every test.

The second argument is JSON, whose keys become the script's globals.
"""

import json
import random  # noqa: F401  (scripts can import only what the build has seen)
import textwrap
import time  # noqa: F401
import traceback

from componentize_py_types import Err


def run_script(arguments, names):
    scope = {**names, **json.loads(arguments[1])}
    exec("def script():\n" + textwrap.indent(arguments[0], " "), scope)
    try:
        return json.dumps(scope["script"]())
    except Err:
        raise
    except Exception:
        raise Err(traceback.format_exc()) from None


def wait(result):
    result.pollable().block()
    return result
