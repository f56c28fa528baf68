"""The walk over a package's modules."""

import importlib
import sys
from pathlib import Path

import pytest
from helpers import write

from gradspec._authoring.packages import import_package
from gradspec._authoring.script_detection import work_on_import
from gradspec._authoring.source import Writer


@pytest.mark.parametrize(
    "source",
    [
        "open('train.bin', 'wb').write(b'')",
        "with path.open(mode='a') as file: pass",
        "args = parser.parse_args()",
        "for batch in batches:\n    model(batch).sum().backward()",
        "def prepare():\n    torch.save(data, path)\nprepare()",
        "try:\n    shutil.rmtree(folder)\nexcept OSError:\n    pass",
        "while True:\n    step()",
    ],
)
def test_a_file_that_works_when_imported_is_a_script(folder, source):
    assert work_on_import(Path(write("module.py", source))).startswith("line ")


@pytest.mark.parametrize(
    "source",
    [
        "logger = logging.getLogger(__name__)\nregister(Model)",
        "TABLE = json.load(open('table.json'))",
        "def main():\n    torch.save(data, path)\nif __name__ == '__main__':\n    main()",
        "try:\n    import kernels\nexcept ImportError:\n    sys.exit('install the kernels')",
        "def recurse():\n    recurse()\nrecurse()",
    ],
)
def test_a_library_module_is_no_script(folder, source):
    assert work_on_import(Path(write("module.py", source))) is None


def test_the_walk_enters_plain_folders_and_reports_what_it_leaves_out(folder, monkeypatch):
    sources = {
        "__init__.py": "",
        "models/vision/deep.py": "",
        "broken.py": "import no_such_module",
        "prepare.py": "open('train.bin', 'w')",
        "__main__.py": "raise SystemExit",
        "tests/test_deep.py": "raise SystemExit",
        "old-models/net.py": "",
        "images/cat.txt": "",
    }
    for name, source in sources.items():
        (folder / "walked" / name).parent.mkdir(parents=True, exist_ok=True)
        write(folder / "walked" / name, source)
    (folder / "walked/models/loop").symlink_to(folder / "walked/models")
    monkeypatch.syspath_prepend(folder)
    imported = import_package(importlib.import_module("walked"))
    names = [module.__name__ for module in imported.modules]
    for name in names:
        del sys.modules[name]
    assert names == ["walked", "walked.models", "walked.models.vision", "walked.models.vision.deep"]
    assert [line.split()[0] for line in imported.omissions] == ["walked.old-models", "walked.prepare", "walked.broken"]


def test_classes_of_one_name_get_aliases_from_their_modules():
    writer = Writer()
    homes = ["lib.layers", "lib.beit", "lib.swin_v2.modeling_swin_v2", "other.beit", "lib.beit"]
    aliases = [writer.imported(home, "Attention") for home in homes]
    assert aliases == ["Attention", "BeitAttention", "SwinV2Attention", "OtherBeitAttention", "BeitAttention"]
