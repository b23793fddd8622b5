"""Nine classroom tasks, their checks, and the commands that build and mark the notebook.

solutions.py        the one source of the student and the solutions notebook
build.py            writes either notebook
checks.py           the list of tasks, and `check`, which the notebook calls
check_attention.py  tasks 1 to 3
check_diversity.py  tasks 4 to 6
check_shortcuts.py  tasks 7 and 8
check_on_data.py    task 9
feedback.py         compares an answer with the right one, and words the difference
mark.py             marks a folder of notebooks into a CSV
kernel.py           runs their cells, and outlives those that crash or never end
"""
