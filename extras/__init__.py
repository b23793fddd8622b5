"""What builds on diversevit.py and data.py: the tool, exercises, studies, the benchmark."""
