"""From the name of a published model or pipeline to references at one commit."""
