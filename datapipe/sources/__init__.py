"""The reader contracts, and readers that are made of other readers."""
