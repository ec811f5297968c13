"""Work for accelerators. A job talks only to storage, and the flow relays what it writes there."""
