"""ZeRO: gradient reduction, master weights and optimizer state, divided between data-parallel replicas."""
