"""The Python blocks of the README and of each docs page run, in order, as they stand."""

import inspect
import pathlib
import re
import sys
import types

import matplotlib.pyplot as plt
import pytest

from tests.examples import FACTORIES
from tests.together.test_hosts import import_nnx

ROOT = pathlib.Path(__file__).parent.parent
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
}


@pytest.mark.filterwarnings("ignore:skipped. check_sharding needs four")  # On a single GPU.
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.wide] * (x == "recipes.md")) for x in PAGES]
)
def test_examples_run(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")  # So that what a page defines can be pickled.
    monkeypatch.setitem(sys.modules, "page", module)
    if any("import nnx" in block for block in PAGES[name]):
        import_nnx()
    for block in PAGES[name]:
        exec(compile(block, name, "exec"), vars(module))
    plt.close("all")


def test_every_optimizer_is_listed():
    page = (ROOT / "docs" / "optimizers.md").read_text("utf-8")
    for name, factory in FACTORIES.items():
        if "learning_rate" in inspect.signature(factory).parameters and "scale_by" not in name:
            assert f"`{name}`" in page
