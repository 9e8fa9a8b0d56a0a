# Some tests import llama_cpp themselves. If that came first, the engine would bind to a second copy of ggml.
import engine.backend.native  # noqa: F401
