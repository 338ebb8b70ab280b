import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.extras import need

OUTPUTS = {
    "agent": r"Review\(mood='happy'\)",
    "extract": r"Place\(city='Lisbon'\)\nPlace\(city='Oslo'\)",
    "search": r"^0\.\d+ Owls hunt at night\.\n0\.\d+ Owls nest",
    "stream": r"(?s)[Oo]wls.* 32 of \d+ prompt tokens",
    "tickets": r"^refund Ticket\(order=4821\)\ndelivery Ticket\(order=1057\)\n$",
}


@pytest.mark.parametrize("file", sorted(Path(__file__).parents[2].glob("examples/*.py")), ids=lambda file: file.stem)
@pytest.mark.slow
def test_an_example_prints_what_it_should(file):
    if "pydantic_ai" in file.read_text():
        need("pydantic_ai", "pydantic-ai")
    output = subprocess.run([sys.executable, file], stdout=subprocess.PIPE, text=True, check=True, timeout=600).stdout
    assert re.search(OUTPUTS[file.stem], output), output
