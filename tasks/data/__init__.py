"""Reading, sharding and streaming captioned images."""
