"""Table 3 of the NNVQ paper: CELP with a Gaussian, a trained and a recurrent excitation."""

import argparse
from pathlib import Path

from benchmarks.common import print_table, run_jobs
from nnvq_torch import read_sequences
from nnvq_torch.speech.paper import EXCITATIONS, PaperCelp
from nnvq_torch.speech.quality import Quality, quality
from nnvq_torch.speech.spectra import RATE

PAPER_MARGINS = {2: 5.05, 4: 0.81, 6: 0.72, 8: 0.54}
_GAUSSIAN_DRAWS = 5


def score(job: tuple[Path, int, str]) -> Quality:
    folder, bits, excitation = job
    train, test = (
        [x[:, 0] for x in read_sequences(folder / part, sample_rate=RATE)]
        for part in ("train", "test")
    )
    model = PaperCelp(1 << bits, excitation=excitation)
    if excitation != "gaussian":
        return quality(zip(test, model.fit(train)(test), strict=True))
    sample = train[::5]  # the baseline gets the best of several codebooks
    draws = {
        seed: quality(zip(sample, model.fit(sample, seed)(sample), strict=True)).snr_db
        for seed in range(_GAUSSIAN_DRAWS)
    }
    return quality(zip(test, model.fit(sample, max(draws, key=draws.get))(test), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path, help="a folder that holds train/ and test/")
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    jobs = [(options.speech, bits, kind) for bits in PAPER_MARGINS for kind in EXCITATIONS]
    scores = iter(run_jobs(score, jobs, options.workers))
    rows = []
    for bits, margin in PAPER_MARGINS.items():
        found = [next(scores) for _ in EXCITATIONS]
        cells = [f"{one.snr_db:.2f} ({one.segmental_snr_db:.2f})" for one in found]
        rows.append([bits, *cells, found[-1].snr_db - found[0].snr_db, margin])
    print_table("Test SNR (segmental SNR), dB", ["bits", *EXCITATIONS, "margin", "paper's"], rows)


if __name__ == "__main__":
    main()
