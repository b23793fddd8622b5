"""Our headline loss helps. It takes a minute: smaller cases do not show it."""

import statistics

import diversevit as dv


def test_on_data_finds_the_real_cue_where_erm_does_not(tmp_path):
    config = dv.configure(
        preset="strong", loss="on-data", seeds=3, device="cpu", out=tmp_path
    )
    sel = [run["rows"]["head"]["ood"] for run in dv.run(config)["runs"]]
    # The gain is about 15 points, and a mean of three seeds wanders by about 3.
    assert statistics.fmean(sel[1::2]) - statistics.fmean(sel[::2]) > 6, sel
