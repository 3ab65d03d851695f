"""The training and evaluation steps, without Lightning. Start reading at `engine.py`."""
