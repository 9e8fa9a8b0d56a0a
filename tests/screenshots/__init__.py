"""Takes the pictures in docs/images from the real window: `python -m tests.screenshots [NAME ...]`."""
