"""Schedules, their simulator and executor, and the transport between stages."""
