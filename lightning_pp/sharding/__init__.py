"""ZeRO: gradient reduction, master weights and optimizer state, divided between the replicas of a stage."""
