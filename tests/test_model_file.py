import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnvq_torch import InputError, load, save
from nnvq_torch.data.framing import Framing
from nnvq_torch.tensor_file import read_tensors, write_tensors
from tests.support import fitted, same, weights

GOLDEN = Path(__file__).parent / "golden"
STORED = GOLDEN / "v1-predictive-stages.safetensors"


@pytest.mark.parametrize("name", json.loads((GOLDEN / "expected.json").read_text()))
def test_released_files_still_give_the_same_codes_and_output(name, device):
    expected = json.loads((GOLDEN / "expected.json").read_text())[name]
    model = load(GOLDEN / name).to(device)
    assert model.encode(expected["x"]).tolist() == expected["codes"]
    output = model.decode(expected["codes"]).cpu()
    torch.testing.assert_close(output, torch.tensor(expected["x_hat"]), atol=1e-4, rtol=0)


def test_the_framing_is_kept_and_the_bytes_repeat(tmp_path):
    model = fitted("codebook")
    model.framing = Framing(group=2, columns=["a", 3], header=["a", "é"])
    save(model, tmp_path / "new" / "a")
    save(load(tmp_path / "new" / "a"), str(tmp_path / "b"))
    assert load(tmp_path / "b").framing == model.framing
    assert (tmp_path / "new" / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path, model = tmp_path / "model", fitted("codebook")
    path.write_text("old")
    with pytest.raises(InputError, match="got Linear"):
        save(torch.nn.Linear(1, 1), path)
    monkeypatch.setattr("os.fsync", lambda _: (_ for _ in ()).throw(OSError("disk full")))
    with pytest.raises(OSError, match="disk full"):
        save(model, path)
    model.units.mean.fill_(torch.nan)
    with pytest.raises(InputError, match=r"NaN or infinity in units\.mean"):
        save(model, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@given(place=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 8))
def test_a_cut_or_flipped_file_never_loads_wrongly(tmp_path_factory, place, bit):
    content = bytearray(STORED.read_bytes())
    position = int(place * len(content))
    if bit == 8:
        del content[position:]
    else:
        content[position] ^= 1 << bit
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(content)
    try:
        model = load(path)
    except InputError as error:
        assert "damaged" in str(error)
    else:  # the flip hit white space
        assert same(weights(model), weights(load(STORED)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h, t: h.update(format_version=3), "format version 3.*upgrade"),
        (lambda h, t: h.update({"class": "eval"}), "'eval' is none of"),
        (lambda h, t: h["arguments"].update(dim=8000), "should be .*8000"),
        (lambda h, t: h["arguments"].update(hidden=10**12), "hidden must be"),
        (lambda h, t: h["arguments"].update(colour=1), "colour"),
        (lambda h, t: h["framing"].update(columns=3), "columns must be a list"),
        (lambda h, t: h["framing"].update(offsets=[0.0], scales=[1.0]), "1 scales do not fit"),
        (lambda h, t: t.pop("head.direct.bias"), r"head\.direct\.bias .* is absent"),
        (lambda h, t: t["units.spread"].fill_(torch.inf), "NaN or infinity"),
    ],
)
def test_a_well_formed_file_with_wrong_content_is_refused(tmp_path, change, message):
    tensors, header = read_tensors(STORED)
    change(header, tensors)
    write_tensors(tmp_path / "model", tensors, header)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "model")


def test_other_files_are_refused(tmp_path):
    torch.save({}, tmp_path / "pickled")
    safetensors.torch.save_file({"a": torch.zeros(1)}, tmp_path / "foreign")
    cases = {"pickled": "not a model", "foreign": "did not write it", "missing": "no such file"}
    for name, message in cases.items():
        with pytest.raises(InputError, match=message):
            load(tmp_path / name)
