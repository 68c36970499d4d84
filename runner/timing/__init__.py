"""How long a function takes and how much memory it needs: timers, sampling and statistics."""
