"""From a source to shards: scanning it, decoding what is new, and keeping the account."""
