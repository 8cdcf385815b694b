"""From a seed, an epoch and a position to tasks. It does no I/O and knows no reader."""
