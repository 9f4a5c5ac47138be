"""Image classifiers with only PyTorch weights, from the export to the labels."""

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

import samebits as sb
from support import export_in_process, normal

pytestmark = pytest.mark.filterwarnings("ignore")

SIDE = 64
PICTURES = [
    Image.fromarray(np.uint8(np.clip(128 + 90 * normal(*size, 3), 0, 255))).resize((90, 70))
    for size in ((5, 7), (30, 20))
]


def with_sane_statistics(model):
    """With those that a new batch norm has, a deep random network gives nearly zeros."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.data.uniform_(0.3, 0.6)
            module.bias.data.uniform_(0, 1)
    with torch.no_grad():
        model.train()(torch.from_numpy(normal(8, 3, SIDE, SIDE)))
    return model.eval()


def assert_same_logits(model, expected):
    found = sb.Classifier(model, activation="none").predict(PICTURES)
    for labels, logits in zip(found, expected.detach().numpy(), strict=True):
        scores = [label["score"] for label in labels]
        np.testing.assert_allclose(scores, np.sort(logits)[::-1], atol=1e-4 * np.abs(logits).max())
    return found


def timm_logits(model):
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model.pretrained_cfg))
    return model.eval()(torch.stack([transform(picture) for picture in PICTURES]))


def test_a_published_timm_model_has_its_scores_and_imagenets_names():
    name = "timm/resnet18.a1_in1k"
    expected = timm_logits(timm.create_model(f"hf-hub:{name}", pretrained=True))
    names = timm.data.ImageNetInfo().label_descriptions()
    best = [labels[0]["label"] for labels in assert_same_logits(name, expected)]
    assert best == [names[index] for index in expected.argmax(1)]


@pytest.mark.parametrize("name", ["mobilenetv2_035", "mobilenetv3_small_050", "test_efficientnet"])
def test_timms_mobile_architectures(tmp_path, name):
    torch.manual_seed(0)
    size = {"input_size": (3, SIDE, SIDE)}
    model = with_sane_statistics(
        timm.create_model(name, num_classes=7, pretrained_cfg_overlay=size)
    )
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    assert_same_logits(export_in_process(tmp_path), timm_logits(model))


@pytest.mark.parametrize(
    ("name", "processor", "settings"),
    [
        ("ResNet", "ConvNext", {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]}),
        ("ViT", "ViT", {"hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 32}),
        ("MobileNetV2", "MobileNetV2", {"depth_multiplier": 0.1}),
        (
            "EfficientNet",
            "EfficientNet",
            {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
        ),
    ],
)
def test_transformers_architectures(tmp_path, name, processor, settings):
    torch.manual_seed(0)
    kind = getattr(transformers, f"{name}ForImageClassification")
    model = with_sane_statistics(kind(kind.config_class(image_size=SIDE, num_labels=7, **settings)))
    model.save_pretrained(tmp_path)
    prepare = getattr(transformers, f"{processor}ImageProcessorPil")(size=SIDE, crop_size=SIDE)
    prepare.save_pretrained(tmp_path)
    expected = model(**prepare(PICTURES, return_tensors="pt")).logits
    assert_same_logits(export_in_process(tmp_path), expected)
