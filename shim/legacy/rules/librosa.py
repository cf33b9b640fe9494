"""librosa, since 0.6. A call in the old form also gets the old defaults that shape its result."""

from __future__ import annotations

from ..forms import positional
from ..rule import Call, Rule

_SPECTRUM = "y sr S n_fft hop_length"
_POSITIONAL = {
    "filters:mel": positional("sr n_fft n_mels fmin fmax htk norm dtype"),
    "filters:get_window": positional("window Nx fftbins"),
    "util.utils:pad_center": positional("data size axis"),
    "util.utils:fix_length": positional("data size axis"),
    "util.utils:frame": positional("x frame_length hop_length axis"),
    "util.utils:normalize": positional("S norm axis threshold fill"),
    "core.audio:load": positional("path sr mono offset duration dtype res_type"),
    "core.audio:resample": positional("y orig_sr target_sr res_type fix scale"),
    "core.audio:get_duration": positional(f"{_SPECTRUM} center"),
    "core.spectrum:stft": positional("y n_fft hop_length win_length window center dtype pad_mode", pad_mode="reflect"),
    "core.spectrum:istft": positional("stft_matrix hop_length win_length window center dtype length"),
    "core.spectrum:power_to_db": positional("S ref amin top_db"),
    "core.spectrum:amplitude_to_db": positional("S ref amin top_db"),
    "effects:trim": positional("y top_db ref frame_length hop_length"),
    "effects:split": positional("y top_db ref frame_length hop_length"),
    "effects:time_stretch": positional("y rate"),
    "effects:pitch_shift": positional("y sr n_steps bins_per_octave res_type"),
    "feature.spectral:melspectrogram": positional(_SPECTRUM, pad_mode="reflect"),
    "feature.spectral:mfcc": positional("y sr S n_mfcc dct_type norm", pad_mode="reflect"),
}

RULES: list[Rule] = [
    *(Call(f"librosa.{target}", "0.10", "positional arguments", repair) for target, repair in _POSITIONAL.items()),
]
