"""What `start.py` does. Standard library only, and it must import on Python 3.8 to say that 3.8 won't do."""
