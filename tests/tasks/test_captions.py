import shutil

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import tf_nlm
from tests.helpers.generated_media import write_image
from tests.helpers.support import assert_builtin_ops, fetch_hub_directory
from tf_nlm.data.media import read_image
from tf_nlm.ops.function_cache import FunctionCache
from tf_nlm.preprocessing.features import extract_image_features
from tf_nlm.serving import media
from tf_nlm.zoo.weights import read_arrays

RESNET18 = "timm/resnet18.a1_in1k"
IMAGENET_DOGS = range(151, 269)


@pytest.fixture(scope="module")
def captioner():
    return tf_nlm.zoo.load("caption-flickr8k")


@pytest.fixture(scope="module")
def photos():
    """Returns 10 images whose captions all mention a dog, and 10 whose captions never do."""
    pairs = tf_nlm.data.load("flickr8k", "valid")
    has_dog = np.reshape(["dog" in pair.target for pair in pairs], (-1, 5))
    paths = np.array([pair.source for pair in pairs[::5]])
    return list(paths[has_dog.all(1)][:10]), list(paths[~has_dog.any(1)][:10])


@pytest.fixture
def jpeg_path(tmp_path):
    return write_image(tmp_path / "whole.jpg")


@pytest.fixture
def invalid_files(jpeg_path, tmp_path):
    Image.open(jpeg_path).save(tmp_path / "whole.png")
    contents = {
        "cut.jpg": jpeg_path.read_bytes()[:2000],
        "cut.png": (tmp_path / "whole.png").read_bytes()[:2000],
        "text.jpg": b"Hello" * 20,
        "empty.jpg": b"",
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    return [tmp_path / name for name in contents]


@pytest.mark.dataset
@pytest.mark.network
def test_resnet18_features_match_timm_classifier_on_dogs(photos):
    resnet = tf_nlm.zoo.load(f"hf://{RESNET18}")
    weights_path = fetch_hub_directory(RESNET18) / "model.safetensors"
    head = read_arrays(weights_path)[0]
    grids = np.stack(
        list(extract_image_features(FunctionCache(), resnet, [*photos[0], *photos[1]]))
    )
    assert grids.shape == (20, 49, 512)
    classes = (grids.mean(1) @ head["fc.weight"].T + head["fc.bias"]).argmax(1)
    dogs, others = np.isin(classes, IMAGENET_DOGS).reshape(2, 10).sum(1)
    assert dogs >= 6
    assert others <= 1


@pytest.mark.slow
@pytest.mark.network
def test_resnet50_features_match_transformers(jpeg_path):
    import torch
    import transformers

    resnet50 = tf_nlm.zoo.load("hf://microsoft/resnet-50")
    pixels = resnet50.resize_image(read_image(jpeg_path)).numpy()[None]
    reference_model = transformers.ResNetModel.from_pretrained("microsoft/resnet-50")
    normalized_pixels = torch.tensor((pixels - resnet50.mean) / resnet50.deviation).permute(
        0, 3, 1, 2
    )
    expected = (
        reference_model(normalized_pixels).last_hidden_state.detach().flatten(2).transpose(1, 2)
    )
    np.testing.assert_allclose(resnet50.features(pixels), expected, atol=2e-3)


@pytest.mark.dataset
@pytest.mark.network
def test_caption_distinguishes_dog_images(captioner, photos, tmp_path):
    dogs, others = (
        ["dog" in text for text in captioner.caption(image_paths)] for image_paths in photos
    )
    assert sum(dogs) >= 9
    assert sum(others) <= 2
    alignment = captioner.align(photos[0][0])
    assert alignment.weights.shape == (len(alignment.target), 36)
    assert len(alignment.plot().axes) == len(alignment.target)


@pytest.mark.slow
@pytest.mark.dataset
@pytest.mark.network
def test_captioner_matches_published_bleu(captioner):
    scores = captioner.measure(*zip(*tf_nlm.data.load("flickr8k", "test"), strict=True))
    published = tf_nlm.zoo.info("caption-flickr8k").scores["test"]
    assert vars(scores) == pytest.approx(published, abs=0.1)
    assert scores.bleu >= 15


def test_read_image_applies_exif_orientation_in_python_and_graph(jpeg_path, tmp_path):
    photo, paths = Image.open(jpeg_path), []
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif.endian, exif[0x112] = "<>"[orientation % 2], orientation
        paths.append(tmp_path / f"{orientation}.jpg")
        photo.save(paths[-1], exif=exif, progressive=orientation == 6)
    gray = Image.fromarray(np.asarray(photo.convert("L"), np.uint16) * 257)
    for index, image in enumerate([gray, *map(photo.convert, ("RGBA", "P", "L", "LA"))]):
        paths.append(tmp_path / f"{index}.png")
        image.save(paths[-1])
    for path in paths:
        pixels, status = media.read_image(tf.constant(path.read_bytes()), tf.identity)
        assert status == "ok"
        np.testing.assert_allclose(pixels.numpy().astype(int), read_image(path), atol=1)
    assert len({read_image(path).tobytes() for path in paths[:8]}) == 8


@pytest.mark.network
def test_caption_error_includes_path(captioner, invalid_files, tmp_path):
    for path in (*invalid_files, tmp_path / "gone.jpg"):
        with pytest.raises((ValueError, FileNotFoundError), match=path.name):
            captioner.caption([path])


@pytest.mark.dataset
@pytest.mark.network
def test_export_accepts_image_bytes(captioner, photos, invalid_files, serve, tmp_path):
    export_directory = tf_nlm.serving.export(captioner, tmp_path / "export")
    assert_builtin_ops(export_directory)
    paths = [photos[0][0], photos[1][0], tmp_path / "wide.png"]
    Image.open(photos[0][1]).resize((640, 400)).save(paths[-1])
    served = serve(export_directory, "serving_default", [*paths, *invalid_files])
    assert served["text"] == captioner.caption(paths) + [""] * 4
    assert served["status"][3:] == ["truncated"] * 2 + ["not a JPEG or PNG file"] * 2


@pytest.mark.slow
@pytest.mark.dataset
@pytest.mark.network
def test_recipe_trains_on_image_list_with_pooled_features(cli, photos, tmp_path):
    rows = [
        f"{shutil.copy(path, tmp_path)}\t{text}"
        for text, paths in zip(("A dog.", "People."), photos, strict=True)
        for path in paths * 2
    ]
    (tmp_path / "my.tsv").write_text("\n".join(rows))
    overrides = ["--set", "encoder.grid=false", "--set", "encoder.image_size=96", "--batch-size", 4]
    output_directory = tmp_path / "run"
    output = cli(
        "train",
        "caption-flickr8k",
        "--train",
        tmp_path / "my.tsv",
        "--out",
        output_directory,
        *overrides,
    )
    assert "38 examples" in output.err  # An image is held out with both of its captions.
    assert not tf_nlm.zoo.info(output_directory).encoder_from
    assert cli("caption", output_directory, photos[0][0], photos[1][0]).out == "A dog.\nPeople.\n"
