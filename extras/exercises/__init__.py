"""Nine classroom tasks, their checks, and the commands that build and mark the notebook.

the notebooks  solutions.ipynb is the source, from which `build` writes student.ipynb
the checks     checks (the list of tasks), check_* (a few tasks each), feedback, pretend_gpu
marking        mark (a folder of notebooks to a CSV), kernel (which runs their cells)
"""
