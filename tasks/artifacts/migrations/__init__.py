"""What lets the outputs of released formats stay cached. Nothing here is ever added to."""
