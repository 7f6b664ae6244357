"""What both workers share."""
