"""The way back: from a model's output to the reader's grid, dates and units."""
