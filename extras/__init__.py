"""What builds on diversevit.py and data.py: exercises, studies and the benchmark."""
