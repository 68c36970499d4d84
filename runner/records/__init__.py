"""The record of a case, and the folder that keeps records. Nothing here imports torch."""
