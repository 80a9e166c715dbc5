"""The example's table, from a few rounds on the digits in place of MNIST."""

from pathlib import Path

import fedfare

STUDY = Path(__file__).parents[2] / "examples/compression/study.yaml"
SHORT = {"repeats": 1, "job.data.source": "digits", "job.stop.rounds": 7, "job.model.hidden": [64]}


def test_each_technique_saves_the_bytes_that_it_should(tmp_path):
    report = fedfare.study(STUDY, tmp_path, overrides=SHORT, workers=1, progress=False)
    assert {run.state for run in report.runs} == {"Complete"}
    variants = {variant.name: variant for variant in report.variants}
    plain = variants.pop("plain").effort
    for name, variant in variants.items():
        downloads_shrink = name.startswith(("download", "pruned", "together"))
        assert (variant.effort.bytes_down < plain.bytes_down) == downloads_shrink, name
        assert (variant.effort.bytes_up < plain.bytes_up) != name.startswith("download"), name
        assert (variant.exported is not None) == downloads_shrink, name
        assert variant.effort.dollars < plain.dollars or name.startswith("secure"), name

    folder = tmp_path / "runs/together/repeat-1"
    whole = fedfare.load_model(folder / "model.safetensors")
    small = fedfare.load_model(folder / "model.compressed.safetensors")
    assert small.keys() == whole.keys()
    assert all(abs(small[name] - whole[name]).max() < 0.01 for name in whole)
