"""Process groups, messages between ranks, and ending all ranks when one fails."""
