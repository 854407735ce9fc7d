"""One compile serves every shape, for each family of model that the zoo's users run.

FARM_TEST_TARGET=cuda, or hip, runs them all on that device instead.
"""

import os

import numpy as np
import pytest

import compiler
from tests.compiler.references import open_session
from tests.families import classifiers, detectors, segmenters, sequences

TARGET = os.environ.get("FARM_TEST_TARGET", "cpu")
TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2}


def images(*shapes, **others):
    random = np.random.default_rng(1)
    return [
        {"image": random.normal(size=(n, 3, h, w)).astype("f4"), **others} for n, h, w in shapes
    ]


def ids(*shape):
    return np.random.default_rng(shape).integers(0, sequences.VOCABULARY, shape)


def padded(batch, length):
    mask = np.arange(length) < np.linspace(length, 1, batch)[:, None]
    return {"ids": ids(batch, length), "mask": mask.astype(np.int64)}


BATCHES = images((1, 32, 32), (3, 45, 27), (2, 20, 70))
SINGLES = images((1, 32, 32), (1, 61, 47), (1, 24, 90))
LINES = images((1, 16, 40), (3, 16, 22), (2, 24, 70))
FAMILIES = {
    classifiers.resnet50: BATCHES,
    classifiers.inception_v3: BATCHES,
    classifiers.mobilenet_v2: BATCHES,
    classifiers.densenet: BATCHES,
    detectors.mtcnn: SINGLES,
    detectors.ssd_vgg16: BATCHES,
    detectors.retinanet: [feed | {"threshold": np.array(0.3, "f4")} for feed in SINGLES],
    detectors.retinaface: SINGLES,
    detectors.yolov3: [feed | {"original": np.float32([[480, 640]])} for feed in SINGLES],
    detectors.yolov5: images((1, 32, 32), (3, 48, 24), (2, 16, 72)),
    segmenters.dbnet: BATCHES,
    segmenters.fcn: BATCHES,
    segmenters.unet: BATCHES,
    sequences.crnn_lstm: LINES,
    sequences.svtr: LINES,
    sequences.bert: [padded(1, 1), padded(3, 17), padded(2, 64)],
    sequences.transformer: [
        {"source": ids(n, source), "target": ids(n, target)}
        for n, source, target in ((1, 9, 1), (3, 5, 12), (2, 40, 33))
    ],
}
SELECTING = {
    detectors.mtcnn,
    detectors.ssd_vgg16,
    detectors.retinanet,
    detectors.retinaface,
    detectors.yolov3,
}
"""Rounding to fp16 changes which boxes these choose, so only fp32 can be compared row by row."""
QUICK = {classifiers.mobilenet_v2, detectors.retinanet, sequences.crnn_lstm, sequences.bert}


def cases():
    for family in FAMILIES:
        half = "fp32" if family in SELECTING else "fp16"
        settings = {(TARGET, "fp32"): family in QUICK}
        if TARGET != "cpu":
            settings = {(TARGET, "fp32"): True, (TARGET, half): True}
        elif family in QUICK:
            settings["sim:gfx942", half] = False
        for (target, precision), quick in settings.items():
            name = f"{family.__name__}-{target}-{precision}"
            marks = () if quick else pytest.mark.slow
            yield pytest.param(family, target, precision, id=name, marks=marks)


def assert_close(results, expected, precision="fp32"):
    for result, wanted in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            allowed = TOLERANCES[precision] * np.abs(wanted).max(initial=0)
            np.testing.assert_allclose(result, wanted, rtol=0, atol=allowed)
        else:
            np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize(("family", "target", "precision"), list(cases()))
def test_one_program_runs_every_shape(family, target, precision):
    model = family()
    program, reference = compiler.compile(model, target, precision), open_session(model)
    compiled = program.compile_count
    for feed in FAMILIES[family]:
        expected = reference.run(None, feed)
        assert all(each.size for each in expected), "an empty result would prove little"
        assert_close(program.run(feed), expected, precision)
    assert program.compile_count == compiled


def test_a_detector_that_finds_nothing_returns_empty_tensors():
    model, feed = detectors.retinanet(), SINGLES[0] | {"threshold": np.array(1, "f4")}
    expected = open_session(model).run(None, feed)
    assert [each.shape for each in expected] == [(0, 4), (0,), (0,)]
    assert_close(compiler.compile(model, TARGET).run(feed), expected)


def test_gpt2_decodes_from_an_empty_cache_that_grows():
    model = sequences.gpt2()
    program, reference = compiler.compile(model, TARGET), open_session(model)
    compiled = program.compile_count
    for batch in (1, 3):
        caches = [np.zeros((batch, sequences.HEADS, 0, sequences.DEPTH), np.float32)] * 4
        for length in (5, 1, 1, 3):
            feed = dict(zip(sequences.GPT2_CACHES, caches, strict=True), ids=ids(batch, length))
            results = program.run(feed)
            assert_close(results, reference.run(None, feed))
            caches = results[1:]
        assert caches[0].shape[2] == 10
    assert program.compile_count == compiled
