"""WebAssembly guests: fibers, WASI, compiled components and the cached Python runner."""
