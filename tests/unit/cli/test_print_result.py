from lexidet.cli.formatting import print_result
from lexidet.flows.api import Result


def test_a_dry_run_prints_the_changes_and_the_warnings_of_planning(tmp_path, capsys):
    print_result(Result(tmp_path, {}, ["boxes.json was not read"], None, None, forecast={}, changes=["--val: dropped"]))
    assert capsys.readouterr().out.split("\n\n\n") == ["--val: dropped", "boxes.json was not read\n"]
