"""Looking after a storage root: removing what nothing needs, and mending what is damaged."""
