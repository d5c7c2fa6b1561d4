"""The benchmark's reader, on a made-up file in NIST's layout."""

import argparse

import pytest

from benchmarks.optim import nist

TEXT = """Starting Values   (lines 3 to  4)
Data              (lines 5 to  7)
  b1 =   1     0.7   2.0E+00  1E-02
  b2 =   5     4     3.0E+00  1E-02
   2E0    1E0
   16.0   2
   .25    0.5
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_reading_and_fitting(newline, tmp_path):
    (tmp_path / "DanWood.dat").write_text(TEXT, newline=newline)
    problem = nist.read(tmp_path / "DanWood.dat")
    assert problem.starts.tolist() == [[1, 5], [0.7, 4]] and problem.data.tolist() == [[2, 16, 0.25], [1, 2, 0.5]]
    assert problem.digits(problem.certified * 1.001) == pytest.approx(3)
    assert problem.digits(nist.fit(problem, problem.starts[0])[0]) == 11


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "header"), (TEXT[:-16], "header"), (TEXT.replace("16.0", "nan"), "line 6"), (TEXT[:-5], "line 7")],
    ids=["empty", "line missing", "no number", "number missing"],
)
def test_malformed_files(text, message, tmp_path):
    (tmp_path / "Bennett5.dat").write_text(text)
    with pytest.raises(SystemExit, match=f"Bennett5.dat.*{message}"):
        nist.main(argparse.Namespace(nist=tmp_path, quick=True))
