"""Answers questions from stdin until it closes."""

import pickle
import shutil
import sys

import jedi
import msgspec

from engine.protocol.home import cache_dir
from workbench.assist.analysis import answer
from workbench.assist.messages import Answer, Question


def _try(question: Question) -> Answer:
    try:
        return answer(question)
    except (pickle.UnpicklingError, EOFError):  # a process was ended while it wrote to the cache
        shutil.rmtree(jedi.settings.cache_directory, ignore_errors=True)
    except Exception:  # jedi trips over some half-written code, and the next key asks again
        pass
    return Answer()


def main() -> None:
    jedi.settings.cache_directory = str(cache_dir() / "jedi")
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    for line in sys.stdin.buffer:
        replies.write(msgspec.json.encode(_try(msgspec.json.decode(line, type=Question))) + b"\n")
        replies.flush()


if __name__ == "__main__":
    main()
