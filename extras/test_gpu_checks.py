"""The checks' pieces are commands that exist, and they go on from each other."""

import pytest

from extras import gpu_checks
from extras.studies import __main__ as studies
from extras.studies import paper, study


def test_after_the_tests_and_the_benchmark_each_piece_adds_a_seed(
    tmp_path, monkeypatch
):
    def train(chosen, out, machine, seeds):
        assert (chosen, out) == (paper.TWENTY, tmp_path / "paper-20")
        assert (machine["device"], machine["data"]) == ("cuda", "cache")
        asked.append(seeds)
        return []

    asked, pieces = [], gpu_checks.pieces("cache", tmp_path)
    monkeypatch.setattr(study, "train", train)
    monkeypatch.setattr(study, "table", lambda *_: "")
    assert list(pieces)[:2] == ["tests", "benchmark"]
    for words in list(pieces.values())[2:]:
        studies.main(words[2:])
    assert asked == [range(10, end) for end in range(11, 31)]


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
