"""Running one step on several ranks by record and replay. Start reading at `recorder.py`."""
