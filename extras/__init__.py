"""What builds on the two files: the tool, the lab, the studies and the benchmark."""
