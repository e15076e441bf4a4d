"""Classifiers, through fit, predict, evaluate, report and export."""

import csv
import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from torch import nn

import ttafit
from ttafit import InputError, ModelError, Policy
from ttafit.evaluation.classification import ClassificationResult
from ttafit.fitting.classification.calibration import fit_calibration
from ttafit.io.class_labels import match_class_labels
from ttafit.postprocessing import ClassCalibration
from ttafit.transforms import Flip, Gamma, View, Zoom

CLASS_NAMES = ["top left", "top right", "=bottom left", "bottom <right>"]
KEYS = {"task": "classification", "class_names": CLASS_NAMES, "channels": 1, "size": 16, "normalize": "dtype"}


def create_network(bias=(0.0, 0, 0, 0)):
    """Its class is the brightest quadrant."""
    network = nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(4, 4))
    network[2].weight.data, network[2].bias.data = 12 * torch.eye(4), torch.tensor(bias)
    return network.eval()


def create_cohort(counts, *, is_inverted=False, noise=0.03, seed=0):
    """Return images of 24 × 32 pixels and their classes: one image per class, and then `counts` more of each."""
    rng, classes = np.random.default_rng(seed), [*range(4), *np.repeat(range(4), counts).tolist()]
    levels = 0.3 + 0.3 * np.eye(4)[classes] + rng.normal(0, noise, (len(classes), 4))
    images = np.kron(levels.reshape(-1, 2, 2), np.ones((12, 16))).clip(0, 1)
    return list(np.rint(255 * (1 - images if is_inverted else images)).astype(np.uint8)), classes


def compute_accuracy(model, images, classes, policy=None):
    return ttafit.evaluate(ttafit.predict(model, images, policy), classes).mean["accuracy"]


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def classifier():
    return ttafit.load_model(create_network(), **KEYS)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """An ONNX classifier, inverted images in class directories, labels for one per class, and their policy."""
    directory = tmp_path_factory.mktemp("classification")
    toys.write_onnx(create_network(), directory / "model.onnx", (1, 1, 16, 16), free=(0,))
    card = toys.write_card(directory / "model.toml", model="model.onnx", class_names=CLASS_NAMES, normalize="dtype")
    images, classes = create_cohort(4, is_inverted=True)
    names = [f"{CLASS_NAMES[class_index]}/{index}.png" for index, class_index in enumerate(classes)]
    for name, image in zip(names, images, strict=True):
        toys.write_image(image, directory / "images" / name)
    labels = directory / "labels.csv"
    labels.write_text("name,label\n" + "".join(map("{},{}\n".format, names[:4], CLASS_NAMES)), "utf-8-sig")
    ttafit.fit(card, directory / "images", labels, out=directory / "policy.json")
    return SimpleNamespace(card=card, images=directory / "images", labels=labels, policy=directory / "policy.json")


def test_commands_adapt_an_onnx_classifier(files, cli, tmp_path):
    inputs, policy = ["--model", files.card, "--images", files.images], tmp_path / "policy.json"

    printed = cli("fit", *inputs, "--labels", files.labels, "--out", policy).out
    cli("predict", *inputs, "--policy", policy, "--out", tmp_path)
    evaluation = ["evaluate", "--predictions", tmp_path, "--labels", files.images, "--csv", tmp_path / "scores.csv"]
    scores, table = json.loads(cli(*evaluation, "--json").out), cli(*evaluation).out

    assert "inverted" in printed and "0 before, 4 after" in printed and policy.read_text() == files.policy.read_text()
    assert Policy.load(policy).fit.verdict == "improved"
    assert scores["mean"]["accuracy"] == 1 and len(scores["cases"]) == 20 and "balanced accuracy 1.000" in table
    row = read_rows(tmp_path / "predictions.csv")[0]
    assert list(row) == ["name", "label", "top left", "top right", "'=bottom left", "bottom <right>"]
    assert (row["name"], row["label"]) == ("'=bottom left/12.png", "'=bottom left")


def test_evaluate_does_not_import_torch(files, tmp_path):
    ttafit.predict(files.card, files.images, out=tmp_path)
    code = "import sys, ttafit.cli as c; assert c.main(sys.argv[1:]) == 0; assert 'torch' not in sys.modules"
    arguments = ["evaluate", "--predictions", tmp_path / "predictions.csv", "--labels", files.labels]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, capture_output=True)


def test_report_scores_only_held_out_images_and_escapes_names(files, cli, tmp_path):
    path = tmp_path / "report.html"

    printed = cli("report", "--model", files.card, "--policy", files.policy, "--images", files.images, "--out", path)

    assert "improves the accuracy" in printed.out and "0.000 to 1.000 on 16 labelled images" in printed.out
    text = path.read_text()
    assert text.partition('id="confusion"')[2].partition("</section>")[0].count(">4</td>") == 4
    assert "bottom &lt;right&gt;" in text and "<right>" not in text and text.count("<figure>") > 20


def test_directory_names_label_only_the_images_argument(files):
    labeled = [min(directory.iterdir()) for directory in files.images.iterdir()]
    fit = ttafit.fit(files.card, labeled, unlabelled=files.images).fit
    assert (len(fit.cases), fit.unlabelled) == (4, 16)


def test_export_and_adapt_match_predict(files, tmp_path):
    calibration = ClassCalibration(scale=0.7, bias=(0, 0.5, -1, 0), weights={2: (0.3, -0.2, 1, 0.1)})
    views = View((Gamma(0.7), Zoom(0.6))), View((Flip(1, 0),))
    policy, images = Policy(views=views, postprocessors=[calibration.to_record()]), create_cohort(0, noise=0.2)[0]
    expected, batch = (
        ttafit.predict(files.card, images, policy).probabilities,
        np.stack(images)[:, None] / np.float32(255),
    )

    card = ttafit.export(files.card, policy, tmp_path / "adapted.onnx")

    (actual,) = onnxruntime.InferenceSession(tmp_path / "adapted.onnx").run(["probabilities"], {"image": batch})
    np.testing.assert_allclose(actual, expected, atol=2e-3)
    np.testing.assert_allclose(ttafit.predict(card, images).probabilities, expected, atol=2e-3)
    np.testing.assert_allclose(ttafit.adapt(files.card, policy)(torch.from_numpy(batch)), expected, atol=1e-5)


def test_baseline_is_the_softmax_and_views_average_logits(classifier):
    pixels = np.random.default_rng(0).integers(256, size=(16, 16), dtype=np.uint8)
    batch = torch.from_numpy(pixels)[None, None] / 255
    logits = create_network()(torch.cat([batch, batch.flip(-1)])).detach()
    for policy, expected in ((None, logits[0]), (Policy(views=[View(), View((Flip(1, 0),))]), logits.mean(0))):
        np.testing.assert_allclose(
            ttafit.predict(classifier, pixels, policy).probabilities[0], expected.softmax(0), 1e-4
        )


def test_reduced_view_is_padded_with_the_edge_color():
    batches, pixels = [], np.full((16, 16), 255, np.uint8)
    pixels[1:15, 1:15] = 0

    def record_batch(batch):
        batches.append(batch)
        return np.zeros((len(batch), 4), np.float32)

    ttafit.predict(ttafit.load_model(record_batch, **KEYS), pixels, Policy(views=[View((Zoom(0.5),))]))
    assert batches[-1][0, 0, :4].min() == 1 and batches[-1][0, 0, 6:10, 6:10].max() == 0


@pytest.mark.parametrize("counts", [20, (30, 3, 3, 3), (3, 3, 30, 30)])
def test_calibration_removes_a_bias_for_any_class_frequencies(counts):
    model = ttafit.load_model(create_network((14.0, 0, -4, 0)), **KEYS)
    images, classes = create_cohort(counts)

    policy = ttafit.fit(model, images[:4], classes[:4], unlabelled=images[4:])

    assert policy.fit.verdict == "improved" and len(policy.views) <= 4
    assert compute_accuracy(model, images, classes, policy) > 0.97 > compute_accuracy(model, images, classes)
    assert not ttafit.fit(model, images[:4], classes[:4], unlabelled=images[4:], views_only=True).postprocessors


@pytest.mark.parametrize("seed", range(4))
def test_imbalanced_cohort_without_shift_keeps_the_baseline(classifier, seed):
    images, classes = create_cohort((30, 3, 3, 3), noise=0.15, seed=seed)
    policy = ttafit.fit(classifier, images[:4], classes[:4], unlabelled=images[4:], budget=8)
    assert policy.is_baseline and policy.fit.verdict == "unchanged"


def test_model_at_chance_fails_with_status_1(files, cli, tmp_path):
    for index in range(12):
        toys.write_image(
            np.full((16, 16), 100 + index, np.uint8), tmp_path / "images" / CLASS_NAMES[index % 4] / f"{index}.png"
        )
    path = tmp_path / "policy.json"

    printed = cli("fit", "--model", files.card, "--images", tmp_path / "images", "--out", path, status=1)

    assert "`class_names`" in printed.err and Policy.load(path).fit.verdict == "failed"


@pytest.mark.parametrize("budget", [1, 3, 10])
def test_fit_counts_every_evaluation_and_respects_the_budget(budget):
    image_counts, network = [], toys.wrap_as_function(create_network())

    def count_images(batch):
        image_counts.append(len(batch))
        return network(batch)

    images, classes = create_cohort(20, is_inverted=True)
    policy = ttafit.fit(
        ttafit.load_model(count_images, **KEYS), images[:4], classes[:4], unlabelled=images, budget=budget
    )
    assert np.ceil(sum(image_counts) / 64) == policy.fit.evaluations <= budget and policy.fit.verdict == "improved"


def test_input_range_is_selected_if_the_card_does_not_set_it():
    def classify_bytes(batch):
        return np.maximum(toys.wrap_as_function(create_network())(batch / 255), 4.5) + np.float32([0.01, 0, 0, 0])

    model = ttafit.load_model(classify_bytes, **{key: value for key, value in KEYS.items() if key != "normalize"})
    images, classes = create_cohort(2)
    policy = ttafit.fit(model, images, classes)
    assert policy.model.keys["std"] == [1 / 255] and compute_accuracy(model, images, classes, policy) == 1


def test_calibration_of_a_large_model_stores_only_the_classes_that_occur():
    classes = torch.arange(60) % 3
    outputs = torch.randn(60, 1000, generator=torch.Generator().manual_seed(0)) + 12 * torch.eye(1000)[classes]
    outputs[:, 7] += 20

    calibration = fit_calibration(
        (outputs - outputs.mean(1, keepdim=True)).double(), classes.where(torch.arange(60) < 3, -1)
    )

    assert set(calibration.weights) == {0, 1, 2} and torch.equal(calibration.compute_logits(outputs).argmax(1), classes)


@given(st.integers(2, 6), st.integers(1, 40), st.integers(0, 99))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_scores_match_scikit_learn(class_count, image_count, seed):
    rng = np.random.default_rng(seed)
    probabilities, expected = (
        rng.dirichlet(np.ones(class_count), image_count),
        rng.integers(class_count, size=image_count),
    )
    result = ClassificationResult(list(map(str, range(image_count))), tuple("abcdef"[:class_count]), probabilities)

    evaluation, predicted = ttafit.evaluate(result, expected), probabilities.argmax(1)

    assert evaluation.mean["accuracy"] == pytest.approx(metrics.accuracy_score(expected, predicted))
    assert evaluation.mean["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(expected, predicted))
    matrix = metrics.confusion_matrix(expected, predicted, labels=range(class_count))
    assert np.array_equal(evaluation.confusion_matrix, matrix)


def test_calibration_error_is_the_weighted_gap_per_bin():
    result = ClassificationResult(list("wxyz"), ("a", "b"), np.array([[0.9, 0.1]] * 3 + [[0.45, 0.55]]))
    expected = 3 / 4 * (0.9 - 2 / 3) + 1 / 4 * (1 - 0.55)
    assert ttafit.evaluate(result, list("aabb")).mean["calibration_error"] == pytest.approx(expected)


@pytest.mark.parametrize("name", ["b/2.png", "b/2", "2.png", "b\\2.png", "images/b/2.png"])
def test_label_names_may_differ_in_suffix_and_leading_directories(name):
    assert match_class_labels(["a/1.png", "b/1.png", "b/2.png"], {name: "y"}, ["x", "y"]).classes == {2: 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,class\n0.png,top left", "requires the columns name,label"),
        ("name,label\n0.png,top lfet", "did you mean `top left`"),
        ("name,label\n0.png,top left\n0.png,top right", "two different classes"),
        ("name,label\nmissing.png,top left", "missing.png: no image"),
        ("name,label\n0.png,top,left", "3 values"),
        ("name,label\n0.png,", "No image has a label"),
        ("", "cannot be read as CSV"),
    ],
)
def test_invalid_labels_are_rejected(files, tmp_path, text, message):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        ttafit.fit(files.card, files.images, tmp_path / "labels.csv")


def test_ambiguous_label_name_is_rejected():
    with pytest.raises(InputError, match=r"matches both a/1\.png and b/1\.png"):
        match_class_labels(["a/1.png", "b/1.png"], {"1.png": "x"}, ["x", "y"])


def test_invalid_image_fails_alone_and_results_are_not_overwritten(files, cli, tmp_path):
    toys.write_image(create_cohort(0)[0][1], tmp_path / "images" / "valid.png")
    (tmp_path / "images" / "truncated.png").write_bytes(b"\x89PNG")
    path = tmp_path / "out" / "predictions.csv"

    printed = cli("predict", "--model", files.card, "--images", tmp_path / "images", "--out", path.parent, status=1)

    assert "truncated.png" in printed.err and [row["label"] for row in read_rows(path)] == ["top right"]
    with pytest.raises(InputError, match="results of other images"):
        ttafit.predict(files.card, files.images, out=path.parent)
    path.write_text(path.read_text().replace("png,top right", "png,top left"))
    with pytest.raises(InputError, match="edited"):
        ttafit.predict(files.card, tmp_path / "images", out=path.parent)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, image: ttafit.predict(model, image, tta="flips", merge="vote50"), "always averaged"),
        (lambda model, image: ttafit.predict(model, np.stack([image] * 5)), "several slices"),
        (lambda model, image: ttafit.predict_case(model, image), "requires masks"),
        (lambda model, image: ttafit.suggest(model, image), "requires masks"),
        (lambda model, image: ttafit.fit(model, image, [0], method="osatta"), "not defined for the task"),
        (lambda model, image: ttafit.fit(model, image, [0], ignore_label=0), "does not apply"),
    ],
)
def test_segmentation_options_are_rejected(classifier, call, message):
    with pytest.raises(InputError, match=message):
        call(classifier, create_cohort(0)[0][0])


def test_output_that_contradicts_the_card_is_rejected():
    image = create_cohort(0)[0][0]
    with pytest.raises(ModelError, match="4 classes, and the card lists 2"):
        ttafit.predict(ttafit.load_model(create_network(), **KEYS | {"class_names": ["a", "b"]}), image)
    with pytest.raises(ModelError, match='task = "classification"'):
        ttafit.predict(ttafit.load_model(create_network(), channels=1, size=16), image)


@pytest.mark.parametrize("library", ["timm", "torchvision", "transformers"])
def test_library_classifiers_match_their_own_preprocessing(library, tmp_path):
    module, pixels = (
        pytest.importorskip(library),
        np.random.default_rng(0).integers(256, size=(160, 160, 3), dtype=np.uint8),
    )
    mean, std = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]) if library == "torchvision" else ([0.5] * 3, [0.5] * 3)
    batch = torch.from_numpy((pixels / 255 - mean) / std).float().movedim(-1, 0)[None]
    torch.manual_seed(0)
    if library == "timm":
        model = network = module.create_model("test_resnet", num_classes=5).eval()
    elif library == "torchvision":
        network = module.models.squeezenet1_1(num_classes=5).eval()
        model = ttafit.load_model(network, task="classification", size=160, mean=mean, std=std)
    else:
        config = module.ViTConfig(
            hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8, image_size=160, num_labels=5
        )
        network, model = module.ViTForImageClassification(config).eval(), tmp_path
        network.save_pretrained(tmp_path)
        module.ViTImageProcessor(size={"height": 160, "width": 160}).save_pretrained(tmp_path)
    output = network(batch)
    expected = getattr(output, "logits", output).softmax(1).detach()
    np.testing.assert_allclose(ttafit.predict(model, pixels).probabilities, expected, atol=1e-5)
