"""Finding and removing what a storage root no longer needs."""
