from .study import Study

STUDY = Study([])
