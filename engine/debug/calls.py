"""What the debugger must know of each host call.

A what-if makes its original's calls again, and their results must be the same. Any call for which that
is wrong has to be listed here. Names without a dot hold for every interface.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def short(label: str) -> str:
    return label.rpartition(".")[2]


# A Python guest can leave these to answer the debugger, and come back.
INTERRUPTIBLE = _names("runtime.wait contexts.sample-again")
FREES = _names("contexts.close queues.free values.free")
SLEEPS = _names(
    "poll.poll pollable.block pollable.ready monotonic-clock.subscribe-duration monotonic-clock.subscribe-instant"
)
# What a watch or a condition may call.
HARMLESS = _names(
    "names find tokenize detokenize store-get store-keys read-vector dot exports now resolution get-random-bytes get-random-u64"
)
PRINTS = _names("write blocking-write-and-flush write-zeroes blocking-write-zeroes-and-flush")
# A visit makes these for real, since they need no model and touch only its own run.
LOCAL = PRINTS | _names("intern-site set-return finish")

OUTWARD = _names("send send-blob broadcast store-set store-delete")
# They report on a world that has moved on.
OUTDATED = _names(
    """now get-launch get-instance-id get-service-id names get-all-models get-all-models-with-traits wait-for-room
    import-module
    store-get store-exists store-keys store-list-keys exports get-all-exported-resources get-all-exported-kv-pages"""
)
# They are made, but what they give depends on chance or on the shape of a batch.
INEXACT = _names(
    """get-random-bytes get-random-u64 get-insecure-random-bytes get-insecure-random-u64 insecure-seed blob.read
    read-vector dot
    get-distributions distribution-result.get debug-query-result.get"""
)
GETTERS = _names("get get-tokens get-distributions")
SAVES = _names("save-adapter download-adapter")
EXPORTS = _names("export-as export-resources export-kv-pages")
IMPORTS = _names("from-export import-resources import-kv-pages")
RELEASES = _names("release release-exported-resources unexport-kv-pages")
LISTINGS = _names("exports get-all-exported-resources get-all-exported-kv-pages")

SENDS = _names("send broadcast")
TAKES = _names("messages.take messages.take-broadcast receive-result.get subscription.get")
