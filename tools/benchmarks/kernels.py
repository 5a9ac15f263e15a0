"""Benchmarks of MFCCs, spectral features and TDOAs through the Python API, against baselines."""

import warnings
from itertools import combinations

import aubio
import audioflux
import librosa
import numpy as np
import scipy.fft
import torch
from audioflux import type as flux_types
from pyroomacoustics.experimental import tdoa

import rtacoustic
from rtacoustic.files.audio import read_audio
from tools.benchmarks.timing import compare_with_baselines

# sample rate (Hz), FFT size, channel count, duration (s), signal kind
BATCH_CASES = [
    (16000, 512, 4, 60, "noise"),
    (48000, 1024, 4, 60, "noise"),
    (16000, 512, 1, 1, "noise"),
    (16000, 512, 4, 600, "noise"),
    (48000, 1024, 16, 10, "noise"),
    (192000, 4096, 1, 60, "noise"),
    (16000, 512, 4, 60, "silence"),
    (48000, 1024, 4, 10, "real"),
]
_AUDIOFLUX_FEATURES = (
    *("centroid", "spread", "skewness", "kurtosis", "slope"),
    *("decrease", "rolloff", "flux", "flatness", "crest"),
)
_AUBIO_FEATURES = (
    "centroid",
    "spread",
    "skewness",
    "kurtosis",
    "slope",
    "decrease",
    "rolloff",
    "specflux",
)


def run_benchmarks(dataset_directory):
    """Yield (case, rtacoustic seconds, baseline name, baseline seconds) for each benchmark."""
    warnings.filterwarnings("ignore", "Empty filters")
    torch.set_num_threads(1)
    for rate_hz, n_fft, channel_count, duration_s, signal_kind in BATCH_CASES:
        if signal_kind == "real" and dataset_directory is None:
            continue
        samples = _make_signal(dataset_directory, signal_kind, rate_hz, channel_count, duration_s)
        case = (
            f"{channel_count} × {rate_hz // 1000} kHz, "
            f"{len(samples) / rate_hz:.0f} s of {signal_kind}"
        )
        yield _benchmark_mfcc(case, samples, rate_hz, n_fft)
        yield _benchmark_all_features(case, samples, rate_hz, n_fft)
    for rate_hz, n_fft, channel_count in ((16000, 512, 4), (48000, 1024, 4), (16000, 512, 1)):
        yield _benchmark_streaming(
            _make_signal(dataset_directory, "noise", rate_hz, channel_count, 20), rate_hz, n_fft
        )
    for rate_hz, duration_s in ((16000, 0.256), (48000, 0.256), (16000, 10)):
        yield _benchmark_delays(rate_hz, duration_s)


def _make_signal(dataset_directory, signal_kind, rate_hz, channel_count, duration_s):
    if signal_kind == "real":
        return read_audio(
            dataset_directory / "room_noise" / "outdoor_noise.flac", rate_hz, 0, duration_s
        )[0]
    noise = np.random.default_rng(0).standard_normal(
        (duration_s * rate_hz, channel_count), np.float32
    )
    return noise * np.float32(0.1 if signal_kind == "noise" else 0)


def _check_agreement(actual, expected, tolerance, description):
    error = np.abs(actual - expected).max()
    if not error <= tolerance * np.abs(expected).max():
        raise SystemExit(f"{description} differs from rtacoustic by {error}")


def _compute_librosa_mfcc(planar, rate_hz, n_fft):
    mel_power = librosa.feature.melspectrogram(
        y=planar, sr=rate_hz, n_fft=n_fft, hop_length=n_fft // 2, n_mels=40, center=False
    )
    return librosa.feature.mfcc(S=librosa.power_to_db(mel_power, top_db=None), n_mfcc=20)


def _make_torch_mfcc(planar, rate_hz, n_fft):
    """Return a function that computes MFCCs in cache-sized blocks, torch's fastest method."""
    filters = torch.tensor(librosa.filters.mel(sr=rate_hz, n_fft=n_fft, n_mels=40).T.copy())
    dct = torch.tensor(
        10 * scipy.fft.dct(np.eye(40, dtype=np.float32), norm="ortho")[:, :20].copy()
    )
    window, frames_per_block = torch.hann_window(n_fft), max(1, 131072 // (n_fft * len(planar)))

    def compute_mfcc():
        blocks = []
        for frames in (
            torch.from_numpy(planar).unfold(1, n_fft, n_fft // 2).split(frames_per_block, dim=1)
        ):
            spectra = torch.fft.rfft(frames * window)
            power = spectra.real.square() + spectra.imag.square()
            blocks.append((power @ filters).clamp_min_(1e-10).log10_() @ dct)
        return torch.cat(blocks, dim=1)

    return compute_mfcc


def _make_audioflux_mel(rate_hz, n_fft):
    return audioflux.MelSpectrogram(
        num=40,
        samplate=rate_hz,
        radix2_exp=n_fft.bit_length() - 1,
        window_type=flux_types.WindowType.HANN,
        slide_length=n_fft // 2,
        normal_type=flux_types.SpectralFilterBankNormalType.BAND_WIDTH,
    )


def _benchmark_mfcc(case, samples, rate_hz, n_fft):
    planar, mel = np.ascontiguousarray(samples.T), _make_audioflux_mel(rate_hz, n_fft)
    baselines = {
        "torch": _make_torch_mfcc(planar, rate_hz, n_fft),
        "librosa": lambda: _compute_librosa_mfcc(planar, rate_hz, n_fft),
        "audioflux": lambda: [mel.mfcc(mel.spectrogram(channel), 20) for channel in planar],
    }

    def run_rtacoustic():
        return rtacoustic.mfcc(samples, rate_hz, n_fft, n_fft // 2)

    _check_agreement(
        run_rtacoustic(), baselines["torch"]().numpy().transpose(1, 0, 2), 1e-3, "torch's MFCC"
    )
    _check_agreement(
        run_rtacoustic(), baselines["librosa"]().transpose(2, 0, 1), 1e-3, "librosa's MFCC"
    )
    return compare_with_baselines(f"`mfcc`, {case}", run_rtacoustic, baselines)


def _benchmark_all_features(case, samples, rate_hz, n_fft):
    """audioflux shares one STFT between both feature sets; rtacoustic computes it twice."""
    planar = np.ascontiguousarray(samples.T)
    linear = audioflux.spectrogram.Spectrogram(
        samplate=rate_hz,
        radix2_exp=n_fft.bit_length() - 1,
        window_type=flux_types.WindowType.HANN,
        slide_length=n_fft // 2,
        data_type=flux_types.SpectralDataType.MAG,
    )
    filters, cepstra = librosa.filters.mel(sr=rate_hz, n_fft=n_fft, n_mels=40), audioflux.XXCC(40)

    def run_baseline():
        for channel in planar:
            magnitudes = linear.spectrogram(channel)
            cepstra.set_time_length(magnitudes.shape[1])
            cepstra.xxcc(filters @ magnitudes**2, 20)
            features = [getattr(linear, name)(magnitudes) for name in _AUDIOFLUX_FEATURES]
        return features

    def run_rtacoustic():
        rtacoustic.mfcc(samples, rate_hz, n_fft, n_fft // 2)
        return rtacoustic.spectral_features(samples, rate_hz, n_fft, n_fft // 2)

    if samples.any():
        _check_agreement(
            run_rtacoustic()[:, -1, :2].T,
            np.array(run_baseline()[:2]),
            1e-2,
            "audioflux's centroid or spread",
        )
    return compare_with_baselines(
        f"MFCC and spectral, {case}", run_rtacoustic, {"audioflux": run_baseline}
    )


def _benchmark_streaming(samples, rate_hz, n_fft):
    """Compare per-hop processing with aubio, which has eight of the ten spectral features."""
    hop, channel_count = n_fft // 2, samples.shape[1]
    hops = samples[: len(samples) // hop * hop].reshape(-1, hop, channel_count)
    planar = np.ascontiguousarray(hops.transpose(0, 2, 1))
    pipeline = rtacoustic.Pipeline(rtacoustic.Config(), rate_hz, channel_count, topics=["features"])
    chains = [
        (
            aubio.pvoc(n_fft, hop),
            aubio.mfcc(n_fft, 40, 20, rate_hz),
            [aubio.specdesc(name, n_fft) for name in _AUBIO_FEATURES],
        )
        for _ in range(channel_count)
    ]

    def run_baseline():
        for block in planar:
            for channel, (transform, cepstrum, features) in zip(block, chains, strict=True):
                spectrum = transform(channel)
                cepstrum(spectrum)
                values = [feature(spectrum) for feature in features]
        return values[0][0] * rate_hz / n_fft

    def run_rtacoustic():
        for block in hops:
            pipeline.process(block)

    centroid_hz = rtacoustic.spectral_features(hops[-2:].reshape(-1, channel_count), rate_hz, n_fft)
    _check_agreement(centroid_hz[0, -1, 0], run_baseline(), 1e-2, "aubio's centroid")
    return compare_with_baselines(
        f"`Pipeline`, features a hop a call, {channel_count} × {rate_hz // 1000} kHz",
        run_rtacoustic,
        {"aubio": run_baseline},
    )


def _benchmark_delays(rate_hz, duration_s):
    """Compare GCC-PHAT on integer delays, with the baseline's interpolation off for speed."""
    sample_count = round(rate_hz * duration_s)
    noise = np.random.default_rng(0).standard_normal(sample_count + 9, np.float32)
    planar = np.array([noise[lag : lag + sample_count] for lag in (0, 3, 1, 7)])
    samples = np.ascontiguousarray(planar.T)

    def run_baseline():
        return np.array([tdoa(b, a, fs=rate_hz) for a, b in combinations(planar, 2)])

    def run_rtacoustic():
        return rtacoustic.time_delays(samples, rate_hz, max_delay_s=0.001)

    _check_agreement(run_rtacoustic(), run_baseline(), 0.01, "pyroomacoustics' delays")
    case = f"`time_delays`, 6 pairs, {rate_hz // 1000} kHz, {duration_s} s"
    return compare_with_baselines(case, run_rtacoustic, {"pyroomacoustics": run_baseline})
