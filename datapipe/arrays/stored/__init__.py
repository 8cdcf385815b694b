"""How an array's stored bytes become values."""
