"""`python -m runner profile`: each launch of a call, what it occupies, and why it takes as long as it does."""
