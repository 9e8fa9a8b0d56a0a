"""What guests can call: the WIT files, and thin layers from each interface to the runtime."""

from engine.api import pie, runner
from engine.sandbox import wasi

FOR_RUNNER = [*wasi.INTERFACES, *runner.INTERFACES]
FOR_COMPONENTS = [*wasi.INTERFACES, *pie.INTERFACES]
