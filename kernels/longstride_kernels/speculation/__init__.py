"""Building, checking and accepting draft trees."""
