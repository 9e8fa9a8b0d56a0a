"""The job that says how much memory this machine's GPUs add to the host's."""

from engine.backend.build import gpu_backends
from engine.jobs import job_main


def gpu_bytes() -> int:
    if gpu_backends() in ([], ["Metal"]):  # Apple's GPU uses the host's memory.
        return 0
    from engine.backend.native import devices

    return devices.discrete_bytes()


if __name__ == "__main__":
    job_main(lambda _: str(gpu_bytes()))
