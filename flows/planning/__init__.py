"""What can be known of a run before any work: whether it is sound, fits and is affordable."""
