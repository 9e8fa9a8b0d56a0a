"""The arrays that a run holds, computes with and loads."""
