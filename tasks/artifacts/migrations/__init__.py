"""What lets the outputs of released formats stay cached."""
