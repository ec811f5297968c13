"""The formats that datasets come in. `base` has the interface and `registry` the list."""
