"""The checks' pieces are commands that exist, and they go on from each other."""

import pytest

from extras import gpu_checks
from extras.experiment.settings.flags import main_parser


def test_each_training_piece_is_a_command_with_a_folder_of_its_own(tmp_path):
    pieces = gpu_checks.pieces("cache", tmp_path).values()
    flags = [main_parser().parse_args(x[1:]) for x in pieces if x[0] == "diversevit.py"]
    assert len({each.out for each in flags}) == len(flags) == 2
    assert {x.device for x in flags} == {"cuda"}


def test_a_piece_that_is_done_is_not_run_again_and_one_that_failed_or_was_cut_off_is(
    tmp_path,
):
    count = ["-c", f"open({str(tmp_path / 'count')!r}, 'a').write('x')"]
    assert gpu_checks.go_on({"a": count}, tmp_path, 600)
    assert not gpu_checks.go_on(
        {"a": count, "b": ["-c", "while True: pass"]}, tmp_path, 0.1
    )
    with pytest.raises(SystemExit, match="'b' failed"):
        gpu_checks.go_on(
            {"a": count, "b": ["-c", "raise SystemExit(1)"]}, tmp_path, 600
        )
    assert gpu_checks.go_on({"a": count, "b": count}, tmp_path, 600)
    assert (tmp_path / "count").read_text() == "xx"
