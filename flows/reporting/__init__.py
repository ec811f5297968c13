"""What people read of a run or a comparison, on the terminal and on its page."""
