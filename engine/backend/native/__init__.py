"""The only code that touches llama.cpp and ggml. No pointer leaves this package."""
