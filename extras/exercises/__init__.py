"""The lab: its tasks, their checks, and the commands that build and mark its notebook.

the notebooks  solutions.ipynb is the source, from which `build` writes student.ipynb
the checks     checks (the tasks), check_* (a few tasks each), feedback, borrowing and
               pretend_gpu
the class      tally (its seeds as a picture)
marking        mark (a folder of notebooks to a CSV), kernel (which runs their cells)
"""
