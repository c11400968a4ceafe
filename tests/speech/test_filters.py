import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import solve_toeplitz
from scipy.signal import lfilter

from nnvq_torch.speech import envelope, lpc, spectra
from nnvq_torch.speech.pitch import HISTORY, PitchPredictor, estimate_lags
from nnvq_torch.speech.quality import quality
from tests.support import voice


def test_levinson_solves_the_normal_equations():
    x = voice(0.5).double().numpy()
    lags = np.correlate(x, x, "full")[len(x) - 1 :][:13]
    filters, error = lpc.levinson(torch.tensor(lags), 0.0)
    np.testing.assert_allclose(-filters[1:], solve_toeplitz(lags[:-1], lags[1:]), atol=1e-6)
    assert float(error) == pytest.approx(lags @ filters.numpy())


@given(st.lists(st.floats(-100, 100), min_size=envelope.BANDS, max_size=envelope.BANDS))
def test_any_envelope_gives_a_stable_filter(bands):
    filters, log_size = envelope.predictors(envelope.by_subframe(torch.tensor([[bands]])))
    assert np.abs(np.roots(filters.flatten().double())).max() < 1 and log_size.isfinite().all()


def test_synthesis_undoes_the_residual(device):
    x = voice(1).double().view(2, -1).to(device)
    filters, _ = envelope.predictors(envelope.by_subframe(envelope.measure(x)))
    residual = lpc.residual(filters, x)
    assert residual.square().sum() < 0.3 * x.square().sum()
    torch.testing.assert_close(lpc.synthesise(filters, residual), x)
    fixed = filters[:1, 9:10].expand_as(filters)
    expected = lfilter([1], fixed[0, 0].cpu(), x.cpu())
    np.testing.assert_allclose(
        lpc.synthesise(fixed, x.view_as(residual)).cpu(), expected, atol=1e-8
    )


def test_the_inverse_stft_gives_the_samples_back():
    x = torch.randn(2, 800)
    torch.testing.assert_close(spectra.inverse_stft(spectra.stft(x, 240, 80), 240, 80), x)


@pytest.mark.parametrize("period", [75, 101, 147])
def test_the_pitch_search_finds_a_period(period):
    x = torch.randn(1, period).repeat(1, 12)[:, :800] * 0.999 ** torch.arange(800)
    assert (estimate_lags(x, 80, 2)[0, 1:] == period).all()
    search = PitchPredictor(40, None).searcher(x.device)
    found, periods = search(
        x[:, :HISTORY], torch.tensor([period - 2]), x[:, HISTORY:][:, :40], torch.eye(40)[None]
    )
    torch.testing.assert_close((found.taps @ periods)[0], x[:, HISTORY:][:, :40], atol=0.01, rtol=0)


def test_quality_of_a_copy_at_half_the_size():
    x = torch.randn(8000)
    found = quality([(x + 3, x / 2), (x * 1e-3, x * 5e-4)])
    assert list(found) == pytest.approx([6.02] * 3, abs=0.02)
