import json
import tracemalloc

import numpy as np
import pytest
from PIL import Image

import samebits as sb
from samebits.data.samples import read_samples
from samebits.models.model import Model
from samebits.models.resolve import open_model
from samebits.runtime.session import Port
from support import MINILM, assert_same_bytes, normal

TOKENS = [Port(name, "int64", ("n", "t")) for name in ("input_ids", "attention_mask")]


def rows(batch):
    return [Port("x", "float32", (batch, 3))]


def pixels(batch):
    return [Port("x", "float32", (batch, 3, 8, 8))]


@pytest.fixture
def read(tmp_path):
    config = {"image_processor_type": "ViTImageProcessor", "size": 8, "do_normalize": False}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    files = Model(tmp_path / "model.onnx", tmp_path)
    return lambda data, inputs: read_samples(data, files, inputs, None)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed, None])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        ("n", [[0], [1], [2], [3], [4]]),
        (1, [[0], [1], [2], [3], [4]]),
        (3, [[0, 1, 2], [3, 4, 3]]),
        (5, [[0, 1, 2, 3, 4]]),
    ],
)
def test_arrays_come_in_batches_that_fit_the_model(read, tmp_path, write, order, batch, expected):
    x = normal(5, 3)
    feeds = {"x": np.asarray(x, ">f8", order), "gain": np.float32(2), "labels": np.arange(5)}
    if write:
        write(tmp_path / "d.npz", **feeds)
    data = tmp_path / "d.npz" if write else iter([feeds])
    batches = read(data, [*rows(batch), Port("gain", "float32", ())])
    for found, indices in zip(batches, expected, strict=True):
        assert_same_bytes(found["x"], x[indices])
        assert list(found) == ["x", "gain"] and found["gain"] == 2


def test_arrays_whose_first_axis_is_not_the_samples_stay_whole(read):
    for shape in (("time", "batch"), ("n", "n")):
        (feeds,) = read([{"x": normal(9, 9)}], [Port("x", "float32", shape)])
        assert feeds["x"].shape == (9, 9)


def peak_bytes(batches):
    tracemalloc.start()
    try:
        return sum(1 for _ in batches), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("write", "name"), [(np.savez, "d.npz"), (np.savez_compressed, "d.npz"), (np.save, "d.npy")]
)
def test_a_large_file_of_arrays_is_never_held_whole(read, tmp_path, write, name):
    write(tmp_path / name, np.ones((400, 10_000), np.float32))
    next(read(tmp_path / name, [Port("x", "float32", None)]))  # so that imports are not counted
    count, peak = peak_bytes(read(tmp_path / name, [Port("x", "float32", ("n", 10_000))]))
    assert count == 400 and peak < 2e6


def test_texts_come_unpadded_and_are_never_held_whole(tmp_path):
    files = open_model(MINILM)
    (tmp_path / "t.tsv").write_text("text\tfiller\n" + f"a b\t{'x' * 20_000}\nc\t\n" * 400)
    batches = read_samples(tmp_path / "t.tsv", files, TOKENS, "text")
    assert [next(batches)["input_ids"].shape for _ in range(2)] == [(1, 4), (1, 3)]
    count, peak = peak_bytes(batches)
    assert count == 798 and peak < 1e6
    fixed = [port._replace(shape=(2, 6)) for port in TOKENS]
    masks = [
        feeds["attention_mask"] for feeds in read_samples(["a", "", "b c"], files, fixed, None)
    ]
    assert np.sum(masks, axis=2).tolist() == [[3, 2], [4, 4]]


def test_a_folders_images_come_by_name_and_other_files_are_counted(read, tmp_path, caplog):
    folder = tmp_path / "images"
    (folder / "b").mkdir(parents=True)
    for level, name in reversed(list(enumerate(["a.PNG", "b/1.bmp", "c.png"]))):
        Image.new("L", (20, 9), level).save(folder / name)
    (folder / "b" / "loop").symlink_to(folder)
    for name in ("notes.txt", "._a.png"):
        (folder / name).write_text("no image")
    levels = [np.rint(255 * feeds["x"][:, 0, 0, 0]).tolist() for feeds in read(folder, pixels(2))]
    assert levels == [[0, 1], [2, 2]]
    assert "skipped 2 other files" in caplog.text
    assert next(read(folder / "c.png", pixels("n")))["x"].shape == (1, 3, 8, 8)
    (folder / "d.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(ValueError, match=r"d\.jpg' as an image"):
        list(read(folder, pixels("n")))


@pytest.mark.parametrize(
    ("data", "inputs", "message"),
    [
        ([], rows(1), r"data is empty.*'x' as float32 \[1, 3\]"),
        ([{"x": normal(0, 3)}], rows("n"), "data is empty"),
        ([{"x": normal(3)}], rows("n"), r"float32 \[3\]; the model takes 'x' as float32 \[n, 3\]"),
        ([{"x": normal(2, 8, 8, 3)}], pixels(1), r"\[2, 8, 8, 3\]; .* \[1, 3, 8, 8\]"),
        ([{"x": np.ones((1, 3), np.uint8)}], rows(1), "as uint8"),
        ([{"input_ids": [[1]]}], TOKENS, "'attention_mask' is missing"),
        ([{"input_ids": [[1]], "attention_mask": [[1], [1]]}], TOKENS, "1 in 'input_ids', 2 in"),
        ([normal(1, 3)], rows(1), r"data\[0\] is ndarray"),
        ({"x": normal(1, 3)}, rows(1), "data is dict"),
        (__file__, pixels(1), "give a folder of images or an .npz"),
        (".", TOKENS, "is a folder.*give a file of texts"),
        ("absent", pixels(1), "No such file"),
    ],
)
def test_the_wrong_data_is_told_what_is_needed(read, data, inputs, message):
    with pytest.raises(sb.Error, match=message):
        list(read(data, inputs))


def test_damaged_and_pickled_files_are_refused(read, tmp_path):
    np.save(tmp_path / "cut.npy", normal(9, 3))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-5])
    np.savez(tmp_path / "objects.npz", x=np.full((2, 3), None))
    (tmp_path / "text.npz").write_text("x")
    for name, message in (("cut.npy", "ends"), ("objects.npz", "object"), ("text.npz", "not an")):
        with pytest.raises(sb.Error, match=message):
            list(read(tmp_path / name, rows("n")))
