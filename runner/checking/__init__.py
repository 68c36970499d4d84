"""Whether a function is right: inputs, the oracle, the pass rule, and what a fault looks like."""
