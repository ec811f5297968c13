"""What keeps the champion from getting worse."""
