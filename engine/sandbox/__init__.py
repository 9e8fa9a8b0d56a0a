"""WebAssembly guests: fibers, WASI and the cached Python runner."""
