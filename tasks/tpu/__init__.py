"""Jobs on rented TPU VMs: the agent on each host, and the flow's watch over them."""
