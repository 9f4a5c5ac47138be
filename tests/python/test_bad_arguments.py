"""Whatever one argument of a public call is replaced by, the call works or raises an sb.Error."""

import inspect
from pathlib import Path

import numpy as np

import decoders
import samebits as sb
import tiny
from support import normal, token_feeds

ODD = [
    *(None, True, -1, 0, 2**40, 2**70, 10**400, 1.5, np.nan, np.inf, 1j, object(), lambda *_: None),
    *("", "no such\0thing", "\ud800", "x/" + "x" * 5000, b"bytes", Path("absent/file"), Path()),
    *([], [None], [[]], [1, "a"], [[1], [2, 3]], [2**70], [("a", 1)], {}, {1: 2}, {"a": None}, {1}),
    *(np.ones(0), np.ones((2, 2)), np.array(["a"]), np.array(3), sb.quantize(normal(3))),
]


def calls():
    """A valid call of each public function, class and method."""
    x, matrix = normal(2, 32), sb.quantize(normal(4, 32), axis=0)
    codes = sb.quantize_per_tensor(x, 0.1, 128, "uint8")
    image = sb.quantize_per_tensor(normal(1, 2, 4, 4), 0.1, 128, "uint8")
    filters, table = sb.quantize(normal(2, 2, 1, 1)), sb.pack_rowwise(x, 8)
    encoder, classifier = tiny.encoder(Path("encoder")), tiny.classifier(Path("classifier"))
    reranker = tiny.classifier(Path("reranker"), labels=("SCORE",))
    decoders.save("llama", Path("decoder"))
    generator = sb.Generator("decoder")
    observer = sb.Observer()
    observer.update(x)
    sb.save({"x": x}, "x.safetensors")
    return {
        sb.activation: (codes, "relu"),
        sb.add: (codes, codes, 0.1),
        sb.as_quantized_tensor: (codes.int_repr(), 0.1, 0),
        sb.avg_pool: (image, 2),
        sb.backends: (),
        sb.choose_qparams_optimized: (x[0], 32, 20, 0.1, 4),
        sb.choose_qparams_rowwise: (x, 20, 0.1, 4),
        sb.concat: ([codes, codes],),
        sb.conv1d: (normal(1, 2, 4), sb.quantize(normal(2, 2, 1))),
        sb.conv2d: (image, filters),
        sb.conv_transpose: (image, filters),
        sb.dequantize_linear: (codes.int_repr(), 0.1, 0),
        sb.embedding_bag: (table, 8, [0, 1], [0]),
        sb.fake_quantize: (x, 0.1, 0, "int8"),
        sb.linear: (x, matrix),
        sb.Linear: (matrix,),
        sb.Linear(matrix).__call__: (x,),
        sb.load: ("x.safetensors",),
        sb.max_pool: (image, 2),
        sb.multiply: (codes, codes, 0.1),
        sb.Observer: (),
        observer.merge: (observer,),
        observer.quantize: (x,),
        observer.update: (x,),
        sb.pack_rowwise: (x, 8),
        matrix.__getitem__: (0,),
        sb.QtRule: (".*", (), "int8", "int8"),
        sb.quantize: (x,),
        sb.quantize_per_channel: (x, [0.1, 0.2], [0, 0], 0, "int8"),
        sb.quantize_per_tensor: (x, 0.1, 0, "int8"),
        sb.resize: (image, (2, 2)),
        sb.Rule: (".*", (), "int8", "int8"),
        sb.save: ({"x": x}, "saved.safetensors"),
        sb.set_num_threads: (2,),
        sb.unpack_rowwise: (table, 8),
        sb.Session: (encoder,),
        sb.Session(encoder).run: (None, token_feeds([3], 9)),
        sb.Embedder: (encoder,),
        sb.Embedder(encoder).encode: (["ok"],),
        sb.Classifier: (classifier,),
        sb.Classifier(classifier).predict: (["ok"],),
        sb.Classifier(reranker).rank: ("ok", ["ok"]),
        sb.Generator: ("decoder",),
        generator.generate: ("ok", 1),
        generator.perplexity: ("ok ok ok",),
        sb.quantize_model: (encoder, "int8"),
        sb.compare: (encoder, encoder),
    }


def test_no_argument_raises_another_kind_of_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    escaped = {}
    for function, arguments in calls().items():
        function(*arguments)
        signature = inspect.signature(
            function.__init__.__get__(0) if inspect.isclass(function) else function
        )
        usual = signature.bind(*arguments).arguments
        for name in signature.parameters:
            for value in ODD:
                try:
                    function(**usual | {name: value})
                except sb.Error:
                    pass
                except Exception as error:
                    escaped[function.__qualname__, name] = f"{value!r:.20}: {error!r:.70}"
    sb.set_num_threads(2)
    assert not escaped, "\n".join(map(str, escaped.items()))
