"""Notice an answer that calls the project's own solution."""

import sys
from pathlib import Path
from types import FrameType
from typing import Any

import diversevit

from .feedback import Answer, Mistake

HERE = Path(__file__).parent
METHOD = Path(diversevit.__file__)
OURS = (str(METHOD), str(HERE.parent / "experiment"), str(HERE / "check_"))
# These solve no task: they score a split, or belong to a check's toy models.
ALLOWED = {"predict", "evaluating", "device_of", "__getattr__"}
ALLOWED |= {"inside", "forward", "step", "lent"}


class OwnWork:
    """Call it in the answer's place. It objects if the answer calls our functions."""

    def __init__(self, answer: Answer) -> None:
        self.__wrapped__ = answer

    def __call__(self, *arguments: Any) -> Any:
        borrowed = []

        def note(frame: FrameType, event: str, _: object) -> None:
            code, caller = frame.f_code, frame.f_back
            if event == "call" and code.co_filename.startswith(OURS) and caller:
                inside = caller.f_code.co_filename.startswith(OURS)
                named = not code.co_name.startswith("<")  # unlike a comprehension
                if named and not inside and code.co_name not in ALLOWED:
                    borrowed.append(code.co_name)

        before = sys.getprofile()
        sys.setprofile(note)
        try:
            return self.__wrapped__(*arguments)
        finally:
            sys.setprofile(before)
            if borrowed:
                problem = f"This calls the project's own `{borrowed[0]}`"
                raise Mistake(f"{problem}. Write it yourself, with PyTorch.")
