"""The work on one batch: read, transform, collate, move to the device."""
