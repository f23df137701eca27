"""Keeps the script for compute-sanitizer in working order where there is no GPU."""

import pytest
from sanitize import PARTS, run_part


@pytest.mark.parametrize("part", [part for part in PARTS if part != "bad_routing"])
def test_each_part_gets_right_answers_on_the_cpu(part):
    run_part(part, "cpu")
