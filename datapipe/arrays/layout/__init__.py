"""What a sample of a file is, and how samples are numbered."""
