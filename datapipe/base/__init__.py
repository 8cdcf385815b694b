"""What everything shares. It knows no reader, format or loader."""
