"""Weights & Biases. Runs are made from stored records, by a process that can be given up on."""
