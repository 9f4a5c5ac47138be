import runpy

from support import ROOT


def test_the_layer_check_finds_an_include_from_a_later_layer(tmp_path):
    layer_problems = runpy.run_path(str(ROOT / "scripts/check_layers.py"))["layer_problems"]
    (tmp_path / "ops").mkdir()
    (tmp_path / "ops/a.h").write_text(
        '#include "samebits/base/error.h"\n#include "samebits/files/file.h"\n'
    )
    assert list(layer_problems(tmp_path)) == [
        "ops/a.h includes samebits/files/file.h, which is not in its layer or an earlier one"
    ]
    assert list(layer_problems(ROOT / "src/samebits")) == []
